// A state graph whose slots are those of one keyed LRU table: the writes and reads of GraphMemory.
//
// Invariant: the graph has a state for each slot below the table's extent, and a slot that the
// table reuses or empties is evicted from the graph in the same step. A hole's state is blank.
//
// Complexity: a step is two table writes. A read searches only for the rows that need neighbours.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "episodic/entries.hpp"
#include "episodic/graph/state_graph.hpp"
#include "episodic/keyed_tables.hpp"

namespace ecore::episodic {

struct GraphSteps {
  Rows states, next_states;
  const int64_t* actions;
  const double* rewards;
  const uint8_t* terminated;
};

// Where a read goes: one row of num_actions per key, but one handle.
struct GraphReading {
  double* values;
  double* counts;
  uint8_t* open;
  int64_t* handles;
};

struct GraphReadOptions {
  size_t k;  // 0 reads matches only.
  double bandwidth, default_value;
  bool pseudo_counts, touch;
};

class GraphMemory {
 public:
  GraphMemory(KeyedTables& tables, size_t num_actions, Backup backup, double gamma,
              double tolerance)
      : tables_(tables), graph_(tables.capacity(), num_actions, backup, gamma, tolerance) {}

  StateGraph& graph() { return graph_; }

  // Records the steps in order, gives the handle of the state that each one left, and then runs up
  // to `budget` backups. If memory runs out, it does all that for the steps that fit, and throws.
  void add(const GraphSteps& steps, size_t budget, int64_t* handles) {
    RowBuffer visits(tables_.dim());
    std::vector<uint8_t> leads_on;
    for (size_t i = 0; i < steps.states.count; ++i) {
      visits.append(steps.states, i);
      leads_on.push_back(!steps.terminated[i]);
      if (steps.terminated[i]) continue;
      visits.append(steps.next_states, i);
      leads_on.push_back(false);
    }
    std::vector<int64_t> next_handles(steps.states.count, -1);
    size_t i = 0;
    bool arriving = false;
    const auto on_visit = [&](size_t, Entry entry, Placement placement) {
      const bool is_new = placement != Placement::matched;
      if (is_new) graph_.place(entry.slot);
      (arriving ? next_handles[i] : handles[i]) = tables_[0].handle(entry.slot);
      StateGraph::Step step;
      const bool is_whole = arriving || steps.terminated[i];
      if (is_whole && resolve(steps, i, handles[i], next_handles[i], step))
        graph_.observe(step, arriving && is_new);
      arriving = !is_whole;
      i += is_whole;
    };
    try {
      const auto reserve = [&](size_t, size_t) { reserve_step(); };
      tables_.write(visits.rows(), true, reserve, on_visit, leads_on.data());
    } catch (const std::bad_alloc&) {
      if (i == 0) throw;
    }
    if (graph_.backup() == Backup::maximum) raise_backwards(steps, i, handles, next_handles.data());
    sweep(budget);
    if (i < steps.states.count) throw std::bad_alloc();
  }

  // Unlinks states as an eviction does. Skips stale handles, and returns how many states went.
  size_t remove(const int64_t* handles, size_t count) {
    const auto reserve = [&](Entry entry) {
      const auto victim = uint32_t(entry.slot);
      graph_.reserve_step(&victim, 1);
    };
    return remove_all(tables_, handles, count, reserve,
                      [&](Entry entry) { graph_.place(entry.slot); });
  }

  size_t sweep(size_t budget) {
    size_t done = 0;
    while (done < budget && graph_.pending() > 0) {
      if (done > 0) tables_.poll();
      done += graph_.sweep(budget - done, kWorkPerPoll);
    }
    return done;
  }

  void read(const Rows& rows, const GraphReadOptions& options, const GraphReading& out) {
    tables_.for_each_read_chunk(rows, options.k, [&](size_t start, const Rows& chunk) {
      const size_t cell = start * graph_.num_actions();
      read_chunk(chunk, options,
                 {out.values + cell, out.counts + cell, out.open + cell, out.handles + start});
    });
  }

  void describe(const int64_t* states, size_t count, const GraphReading& out) const {
    for (size_t row = 0; row < count; ++row) describe_row(Slot(states[row]), row, out);
  }

 private:
  static constexpr size_t kWorkPerPoll = 1 << 14;

  // Rows gathered from other batches.
  class RowBuffer {
   public:
    explicit RowBuffer(size_t dim) : dim_(dim) {}

    void append(const Rows& from, size_t row) {
      keys_.insert(keys_.end(), from.keys + row * dim_, from.keys + (row + 1) * dim_);
      if (from.ids) ids_.push_back(from.ids[row]);
    }
    Rows rows() const {
      return {keys_.data(), keys_.size() / dim_, ids_.empty() ? nullptr : ids_.data()};
    }

   private:
    size_t dim_;
    std::vector<float> keys_;
    std::vector<int64_t> ids_;
  };

  // A step places up to two states. In a full table each evicts the oldest, unless the step has
  // just used that one. So only the three oldest states are at risk.
  void reserve_step() {
    const KeyedTable& table = tables_[0];
    graph_.reserve_states(table.extent_after(2));
    uint32_t victims[3];
    size_t count = 0;
    Slot slot = table.size() + 2 > table.capacity() ? table.oldest() : kNoSlot;
    for (; slot != kNoSlot && count < 3; slot = table.newer(slot)) victims[count++] = slot;
    graph_.reserve_step(victims, count);
  }

  // Turns step i into slots. Returns false if either of its states has been evicted.
  bool resolve(const GraphSteps& steps, size_t i, int64_t handle, int64_t next_handle,
               StateGraph::Step& step) const {
    const Slot source = tables_.locate(handle).slot;
    const Slot target = tables_.locate(next_handle).slot;
    step = {uint32_t(source), uint32_t(steps.actions[i]),
            steps.terminated[i] ? StateGraph::kTerminal : uint32_t(target), steps.rewards[i]};
    return source != kNoSlot && (steps.terminated[i] || target != kNoSlot);
  }

  // Takes an episode's return to its first step in one pass, whatever the budget.
  void raise_backwards(const GraphSteps& steps, size_t count, const int64_t* handles,
                       const int64_t* next_handles) {
    for (size_t i = count; i-- > 0;) {
      StateGraph::Step step;
      if (resolve(steps, i, handles[i], next_handles[i], step)) graph_.raise(step);
      if ((i + 1) % kWorkPerPoll == 0) tables_.poll();
    }
  }

  void read_chunk(const Rows& rows, const GraphReadOptions& options, const GraphReading& out) {
    const Found found =
        tables_.find(rows, options.k ? Seek::match_or_neighbors : Seek::match, options.k);
    // Most matches need no search. Those that do get a second one, together.
    RowBuffer wanting(tables_.dim());
    std::vector<bool> is_wanting(rows.count);
    for (size_t row = 0; row < rows.count && options.k; ++row) {
      is_wanting[row] = found.match(row) != kNoSlot &&
                        (options.pseudo_counts || has_unknown_action(found.match(row)));
      if (is_wanting[row]) wanting.append(rows, row);
    }
    const Found around = tables_.find(wanting.rows(), Seek::neighbors, options.k);

    for (size_t row = 0, next = 0; row < rows.count; ++row) {
      const Found& source = is_wanting[row] ? around : found;
      const size_t at = is_wanting[row] ? next++ : row;
      const Slot match = found.match(row);
      describe_row(match, row, out);
      if (is_wanting[row] || match == kNoSlot) generalise(source, at, options, row, out);
      if (!options.touch) continue;
      if (is_wanting[row]) tables_.touch(wanting.rows(), around, at);
      tables_.touch(rows, found, row);
    }
    std::replace_if(
        out.values, out.values + rows.count * graph_.num_actions(),
        [](double value) { return std::isnan(value); }, options.default_value);
  }

  // Fills one row of a reading with what a state knows itself. `kNoSlot` knows nothing.
  void describe_row(Slot state, size_t row, const GraphReading& out) const {
    const size_t num_actions = graph_.num_actions();
    const bool exists = state != kNoSlot;
    out.handles[row] = exists ? tables_[0].handle(state) : -1;
    for (size_t action = 0; action < num_actions; ++action) {
      const size_t cell = row * num_actions + action;
      out.values[cell] =
          StateGraph::or_nan(exists ? graph_.q(state)[action] : StateGraph::kUnknown);
      out.counts[cell] = exists ? graph_.tries(state)[action] : 0;
      out.open[cell] = !exists || graph_.frontier().is_open(state, action);
    }
  }

  bool has_unknown_action(Slot state) const {
    const double* const end = graph_.q(state) + graph_.num_actions();
    return std::find(graph_.q(state), end, StateGraph::kUnknown) != end;
  }

  // Fills in a row's unknown actions from its neighbours, or with pseudo-counts all its actions.
  //
  // Q under the pseudo-counts sum_j w_j n(j,a,s') is the mean of Q(j,a) with weights w_j N(j,a),
  // because each Q(j,a) is itself the mean over its edges. So no edge needs to be visited.
  void generalise(const Found& found, size_t at, const GraphReadOptions& options, size_t row,
                  const GraphReading& out) const {
    for (size_t action = 0; action < graph_.num_actions(); ++action) {
      const size_t cell = row * graph_.num_actions() + action;
      if (!options.pseudo_counts && !std::isnan(out.values[cell])) continue;
      // Weights are relative to the nearest that knows the action, so they cannot all underflow.
      double nearest = 0, total = 0, sum = 0;
      for (size_t j = 0; j < found.count(at); ++j) {
        const uint32_t state = uint32_t(found.slots(at)[j]);
        if (graph_.q(state)[action] == StateGraph::kUnknown) continue;
        const double distance = std::sqrt(found.distances(at)[j]);
        if (total == 0) nearest = distance;
        double weight = std::exp((nearest - distance) / options.bandwidth);
        if (options.pseudo_counts) weight *= graph_.tries(state)[action];
        total += weight;
        sum += weight * graph_.q(state)[action];
      }
      if (total == 0) continue;
      out.values[cell] = sum / total;
      // A state matched by id or by threshold may lie at a distance, yet its own tries are whole.
      if (options.pseudo_counts)
        out.counts[cell] =
            std::max(out.counts[cell], total * std::exp(-nearest / options.bandwidth));
    }
  }

  KeyedTables& tables_;
  StateGraph graph_;
};

}  // namespace ecore::episodic

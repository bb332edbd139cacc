// A tabular model over plain slots, and the backups that keep its action values up to date.
//
// Layout: one record of doubles per state, [U, Q(0..A), N(0..A)], which is all that a backup needs
// of a predecessor. N counts an action's tries. U is the value last passed to predecessors. An
// unknown Q is -inf, so that V is a plain maximum. Edges, the queue and exhaustion each have a
// header of their own.
//
// Invariants:
// - A state is queued exactly when |V - U| exceeds the tolerance, so the queue is derived state.
// - Expected backup: Q(s,a) is the mean over its tries of r + gamma U(s'); U starts at 0.
// - Maximum backup: Q only rises; U starts unknown, so nothing is assumed of an unseen future.
//
// Complexity: a backup is O(in-degree * (A + log n)). Eviction is O(degree * A).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "base/paged_array.hpp"
#include "episodic/graph/backup_queue.hpp"
#include "episodic/graph/edge_lists.hpp"
#include "episodic/graph/frontier.hpp"

namespace ecore::episodic {

enum class Backup { maximum, expected };

class StateGraph {
 public:
  static constexpr uint32_t kTerminal = UINT32_MAX;  // In place of a step's target.
  static constexpr double kUnknown = -std::numeric_limits<double>::infinity();

  // A value as users and files see it.
  static double or_nan(double value) {
    return value == kUnknown ? std::numeric_limits<double>::quiet_NaN() : value;
  }

  struct Step {
    uint32_t source, action, target;
    double reward;
  };

  StateGraph(size_t capacity, size_t num_actions, Backup backup, double gamma, double tolerance)
      : num_actions_(num_actions),
        stride_(1 + 2 * num_actions),
        backup_(backup),
        gamma_(gamma),
        tolerance_(tolerance),
        records_(capacity * stride_),
        edges_(capacity),
        frontier_(capacity, num_actions) {}

  size_t size() const { return size_; }
  size_t num_actions() const { return num_actions_; }
  size_t pending() const { return queue_.size(); }
  Backup backup() const { return backup_; }
  const EdgeLists& edges() const { return edges_; }
  const Frontier& frontier() const { return frontier_; }
  size_t nbytes() const {
    return records_.nbytes() + edges_.nbytes() + frontier_.nbytes() + queue_.nbytes();
  }

  double passed(uint32_t state) const { return records_[state * stride_]; }
  const double* q(uint32_t state) const { return &records_[state * stride_ + 1]; }
  const double* tries(uint32_t state) const { return q(state) + num_actions_; }
  double value(uint32_t state) const { return largest(q(state), num_actions_); }

  void reserve_states(size_t count) {
    records_.grow(count * stride_);
    edges_.grow(count);
    frontier_.grow(count);
    queue_.grow(count);
  }

  // After this, observing a step cannot fail, and nor can first evicting any of these states.
  void reserve_step(const uint32_t* victims, size_t count) {
    // A list of n endings takes at most 4 (n + 1) more items for each ending that it gains.
    const size_t at_worst = 4 * (num_actions_ + 1);
    size_t items = at_worst;
    for (size_t i = 0; i < count; ++i) {
      const auto arrivals = edges_.arrivals(victims[i]);
      if (arrivals.size * at_worst <= kItemsNotWorthCounting) {
        items += arrivals.size * at_worst;
        continue;
      }
      for (const Arrival& edge : arrivals) items += 4 * (edges_.endings(edge.source).size + 1);
    }
    edges_.reserve(items);
  }

  // Starts a new state in the next free slot, or in place of the one that is there. It needs both
  // reservations.
  void place(uint32_t state) {
    if (state < size_) {
      evict(state);
    } else {
      ++size_;
    }
    writable_passed(state) = backup_ == Backup::maximum ? kUnknown : 0.0;
    std::fill_n(writable_q(state), num_actions_, kUnknown);
    std::fill_n(writable_tries(state), num_actions_, 0.0);
    frontier_.reset(state);
  }

  // Counts a step and updates its Q. `discovery` says that this step created its target.
  void observe(const Step& step, bool discovery) {
    link(step.source, step.action, step.target, {1, step.reward}, discovery);
    if (backup_ == Backup::maximum) return raise(step);
    const double future = step.target == kTerminal ? 0.0 : passed(step.target);
    const double sample = step.reward + gamma_ * future;
    double& q = writable_q(step.source)[step.action];
    q = q == kUnknown ? sample : q + (sample - q) / tries(step.source)[step.action];
    requeue(step.source);
  }

  // The maximum backup of one step that has been observed.
  void raise(const Step& step) {
    const double future = step.target == kTerminal ? 0.0 : value(step.target);
    if (future == kUnknown) return;
    double& q = writable_q(step.source)[step.action];
    q = std::max(q, step.reward + gamma_ * future);
    requeue(step.source);
  }

  // Runs backups until the queue is empty, `budget` are done, or about `max_edges` edges have been
  // followed. Returns how many it ran.
  size_t sweep(size_t budget, size_t max_edges) {
    size_t done = 0;
    for (size_t followed = 0; done < budget && followed < max_edges && pending() > 0; ++done) {
      const uint32_t state = queue_.pop();
      prefetch_for(state);
      if (backup_ == Backup::maximum)
        back_up_maximum(state);
      else
        back_up_expected(state);
      followed += 1 + edges_.arrivals(state).size;
    }
    return done;
  }

  void clear() {
    records_.clear();
    frontier_.clear();
    edges_.clear();
    queue_ = BackupQueue();
    size_ = 0;
  }

  // Adds tries to an edge and leaves Q alone. Returns whether the edge is new.
  bool link(uint32_t source, uint32_t action, uint32_t target, const Tally& tally, bool discovery) {
    Tally& edge =
        target == kTerminal ? edges_.ending(source, action) : edges_.edge(source, action, target);
    const bool is_new = edge.count == 0;
    edge.merge(tally);
    // In this order an action that stays open is not closed and reopened all the way to its root.
    if (discovery) frontier_.attach(target, source, action);
    double& tries = writable_tries(source)[action];
    if (tries == 0) frontier_.mark_tried(source, action);
    tries += tally.count;
    return is_new;
  }

  // Sets a state's Q and U outright, as loading does.
  void assign(uint32_t state, const double* q, double passed) {
    std::copy_n(q, num_actions_, writable_q(state));
    writable_passed(state) = passed;
    if (value(state) != kUnknown) requeue(state);
  }

 private:
  static constexpr size_t kItemsNotWorthCounting = 4096;

  static double largest(const double* values, size_t count) {
    if (count <= 4) {  // Indices that overlap cost less than a loop's branches.
      const double ends = std::max(values[0], values[count - 1]);
      return std::max(ends, std::max(values[(count - 1) / 2], values[count / 2]));
    }
    double best = values[0];
    for (size_t i = 1; i < count; ++i) best = std::max(best, values[i]);
    return best;
  }

  double& writable_passed(uint32_t state) { return records_[state * stride_]; }
  double* writable_q(uint32_t state) { return &records_[state * stride_ + 1]; }
  double* writable_tries(uint32_t state) { return writable_q(state) + num_actions_; }

  // The state must know an action.
  void requeue(uint32_t state) {
    queue_.set(state, std::abs(value(state) - passed(state)), tolerance_);
  }

  // A large graph's backups wait on memory: for this one's predecessors, and the next one's edges.
  void prefetch_for(uint32_t state) const {
    for (const Arrival& edge : edges_.arrivals(state)) {
      prefetch(&records_[edge.source * stride_]);
      prefetch(edges_.arrivals_address(edge.source));
      prefetch(tries(edge.source) + edge.action);
    }
    if (pending() == 0) return;
    const auto next = edges_.arrivals(queue_.likely_next());
    for (size_t i = 0; i < std::min<size_t>(next.size, 16); i += kCacheLine / sizeof(Arrival))
      prefetch(&next[i]);
    prefetch(q(queue_.likely_next()));
  }

  void back_up_maximum(uint32_t state) {
    const double future = gamma_ * (writable_passed(state) = value(state));
    for (const Arrival& edge : edges_.arrivals(state)) {
      double& q = writable_q(edge.source)[edge.action];
      if (edge.tally.reward + future <= q) continue;
      q = edge.tally.reward + future;
      requeue(edge.source);
    }
  }

  void back_up_expected(uint32_t state) {
    const double now = value(state);
    const double change = gamma_ * (now - passed(state));
    writable_passed(state) = now;
    for (const Arrival& edge : edges_.arrivals(state)) {
      const double probability = edge.tally.count / tries(edge.source)[edge.action];
      writable_q(edge.source)[edge.action] += probability * change;
    }
    // A pass of its own: a predecessor with several edges here is then ranked by its final value,
    // and does not leave outdated tickets in the queue.
    for (const Arrival& edge : edges_.arrivals(state)) requeue(edge.source);
  }

  // Each edge into the state becomes an ending of the same worth, so no Q changes.
  void evict(uint32_t state) {
    frontier_.detach(state);
    for (const Departure& edge : edges_.departures(state))
      if (frontier_.was_found_by(edge.target, state, edge.action)) frontier_.detach(edge.target);
    edges_.remove_outgoing(state);
    const double future = passed(state) == kUnknown ? 0.0 : gamma_ * passed(state);
    edges_.remove_incoming(state, [&](const Arrival& edge) {
      edges_.ending(edge.source, edge.action).merge({edge.tally.count, edge.tally.reward + future});
    });
    queue_.remove(state);
  }

  size_t num_actions_, stride_;
  Backup backup_;
  double gamma_, tolerance_;
  size_t size_ = 0;
  PagedArray<double> records_;
  EdgeLists edges_;
  Frontier frontier_;
  BackupQueue queue_;
};

}  // namespace ecore::episodic

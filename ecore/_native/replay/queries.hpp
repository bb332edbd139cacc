// Small questions about a buffer's steps, asked by handle.
//
// Those that need a live handle throw std::out_of_range for any other.
// Complexity: O(1) a handle, and O(n) for those about all steps.
#pragma once

#include <numeric>

#include "replay/handles.hpp"
#include "replay/subset.hpp"

namespace ecore::replay {

// Writes the handles of the newest `count` steps, oldest first. It must be in [1, size()].
inline void list_handles(const Buffer& buffer, size_t count, int64_t* handles) {
  if (buffer.in_ring_order) {
    const Handles known(buffer);
    const size_t wrapped = std::min<size_t>(count, buffer.cursor), older = count - wrapped;
    if (older > 0) std::iota(handles, handles + older, known.at(buffer.size() - older));
    if (wrapped > 0) std::iota(handles + older, handles + count, known.at(buffer.cursor - wrapped));
    return;
  }
  if (count == buffer.size()) {
    for (Slot slot : buffer.table.by_age()) *handles++ = buffer.table.handle(slot);
    return;
  }
  std::vector<int64_t> slots = Subset(buffer, count).list();
  const auto older = [&](Slot a, Slot b) { return buffer.table.is_older(a, b); };
  if (!std::is_sorted(slots.begin(), slots.end(), older))
    std::sort(slots.begin(), slots.end(), older);
  // Only a file whose serials repeat or skip can make the list longer or shorter.
  if (slots.size() < count) {
    const std::vector<Slot> all = buffer.table.by_age();
    slots.assign(all.begin(), all.end());
  }
  for (size_t i = slots.size() - count; i < slots.size(); ++i)
    *handles++ = buffer.table.handle(slots[i]);
}

inline void find_live(const Buffer& buffer, const int64_t* handles, size_t count, char* live) {
  const Handles known(buffer);
  for (size_t i = 0; i < count; ++i) live[i] = known.find(handles[i]) != kNoSlot;
}

inline void find_slots(const Buffer& buffer, const int64_t* handles, size_t count, int64_t* slots) {
  const Handles known(buffer);
  for (size_t i = 0; i < count; ++i) slots[i] = known.find_live(handles[i]);
}

inline void find_handles(const Buffer& buffer, const int64_t* slots, size_t count,
                         int64_t* handles) {
  const Handles known(buffer);
  for (size_t i = 0; i < count; ++i) handles[i] = known.at(slots[i]);
}

inline const Episodes& listed_episodes(const Buffer& buffer) {
  require(buffer.episodes.has_value(), "this buffer does not list its episodes' steps");
  return *buffer.episodes;
}

// Writes each step's place among the stored steps of its episode, and how many those are.
inline void find_places(const Buffer& buffer, const int64_t* handles, size_t count, int64_t* places,
                        int64_t* lengths) {
  const Episodes& episodes = listed_episodes(buffer);
  const Handles known(buffer);
  for (size_t i = 0; i < count; ++i) {
    const Slot slot = known.find_live(handles[i]);
    places[i] = episodes.place_of(slot);
    lengths[i] = episodes.length(slot);
  }
}

// Replaces each place by the handle of the step that has it, in the episode of the given step.
inline void find_at_places(const Buffer& buffer, const int64_t* handles, size_t count,
                           int64_t* places) {
  const Episodes& episodes = listed_episodes(buffer);
  const Handles known(buffer);
  for (size_t i = 0; i < count; ++i) {
    const Slot slot = known.find_live(handles[i]);
    require(static_cast<size_t>(places[i]) < episodes.length(slot), "a place is past its episode");
    places[i] = known.at(episodes.at_place(slot, places[i]));
  }
}

inline int64_t slot_mask(const Buffer& buffer) { return buffer.table.slot_of(-1); }

inline int64_t largest_handle(const Buffer& buffer) { return buffer.largest_handle; }

// Files do not hold the largest handle, so loading finds it among the steps. Nor do they promise
// that a ring is in order.
inline void find_largest_handle(Buffer& buffer) {
  const StepTable& table = buffer.table;
  const Handles expected(buffer);
  for (Slot slot = 0; slot < buffer.size(); ++slot) {
    buffer.largest_handle = std::max(buffer.largest_handle, table.handle(slot));
    const Slot before = slot > 0 ? slot - 1 : buffer.size() - 1;
    buffer.in_ring_order &= table.handle(slot) == expected.at(slot) &&
                            (table.full() || table[slot].generation == table.first_generation) &&
                            (slot == buffer.cursor || table[before].serial < table[slot].serial);
  }
}

// The slot that a plain ring writes next.
inline Slot ring_position(const Buffer& buffer) {
  return buffer.table.full() ? buffer.cursor : buffer.size();
}

// They are valid until the buffer changes.
inline std::vector<std::string_view> find_snapshots(const Buffer& buffer, const int64_t* handles,
                                                    size_t count) {
  const Handles known(buffer);
  std::vector<std::string_view> found(count);
  for (size_t i = 0; i < count; ++i) found[i] = (*buffer.snapshots)[known.find_live(handles[i])];
  return found;
}

inline void copy_priorities(const Buffer& buffer, size_t channel, const int64_t* handles,
                            size_t count, double* priorities) {
  const Handles known(buffer);
  const auto copy = [&](const auto& sampler) {
    for (size_t i = 0; i < count; ++i)
      priorities[i] = sampler.priority(known.find_live(handles[i]));
  };
  std::visit(copy, buffer.samplers[channel]);
}

inline PriorityStats priority_stats(const Buffer& buffer, size_t channel, bool pinned_only) {
  return std::visit([&](const auto& sampler) { return sampler.stats(pinned_only); },
                    buffer.samplers[channel]);
}

inline int64_t batches_drawn(Buffer& buffer, size_t channel) {
  return buffer.sampler(channel).batches;
}

inline void raise_max_priority(Buffer& buffer, size_t channel, double priority) {
  require(priority <= buffer.checks.rule(channel).limit, "the priority is too large");
  buffer.sampler(channel).max_seen = std::max(buffer.sampler(channel).max_seen, priority);
}

// The handles of `count` distinct unpinned steps, or if it is negative of the usual number.
inline std::vector<int64_t> eviction_candidates(Buffer& buffer, int64_t count) {
  if (count < 0) count = buffer.eviction->usual_count(buffer.size() - buffer.num_pinned());
  std::vector<int64_t> found = buffer.eviction->candidates(buffer.random, count);
  for (int64_t& slot : found) slot = buffer.table.handle(slot);
  return found;
}

// An unbroken run of an episode's stored steps.
struct EpisodeSummary {
  int64_t handle;
  int64_t length;
  double total_reward;
  double score;
  bool finished;
};

inline std::vector<EpisodeSummary> summarize_episodes(const Buffer& buffer) {
  const StepTable& table = buffer.table;
  const auto opens = [](const Step& step) { return step.is(kFirst) || step.previous == kNoSlot; };
  std::vector<EpisodeSummary> summaries;
  for (Slot slot : table.by_age(opens)) {
    EpisodeSummary summary{table.handle(slot), 1, table[slot].reward, 0, true};
    for (; table[slot].is(kContinues); ++summary.length) {
      slot = table[slot].next;
      summary.total_reward += table[slot].reward;
    }
    const Stream& stream = buffer.streams[table[slot].stream];
    summary.finished = buffer.waiting || !stream.open || stream.last != slot;
    if (buffer.options.scored()) {
      summary.score = buffer.columns[buffer.options.score_column].get<double>(table.row(slot));
    }
    summaries.push_back(summary);
  }
  return summaries;
}

// Writes the undiscounted sum of each run's vector rewards.
inline void sum_reward_vectors(const Buffer& buffer, const std::vector<EpisodeSummary>& runs,
                               double* totals) {
  const size_t size = buffer.options.reward_size();
  const Column& rewards = buffer.columns[buffer.options.reward_column];
  for (const EpisodeSummary& run : runs) {
    std::fill_n(totals, size, 0.0);
    Slot slot = buffer.table.slot_of(run.handle);
    for (int64_t i = 0; i < run.length; ++i, slot = buffer.table[slot].next) {
      for (size_t k = 0; k < size; ++k) totals[k] += rewards.get<float>(buffer.table.row(slot), k);
    }
    totals += size;
  }
}

}  // namespace ecore::replay

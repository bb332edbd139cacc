// The steps that are never evicted, and the way round them for the ring's cursor.
//
// Layout: the pinned slots in order of arrival, and for each such slot its rank in that order and
// a later slot to try instead. All of it is derived from the rows' flags.
// Invariant: every slot from a pinned one up to its `skip`, cyclically, is pinned.
// Complexity: amortised O(log n) at worst, however few slots are left unpinned.
#pragma once

#include <algorithm>

#include "base/paged_array.hpp"
#include "replay/policies/policy.hpp"
#include "replay/step_table.hpp"

namespace ecore::replay {

class PinnedSteps : public Policy {
 public:
  explicit PinnedSteps(const StepTable& table)
      : table_(table), slots_(table.capacity()), entries_(table.capacity()) {}

  size_t size() const { return slots_.size(); }
  bool contains(Slot slot) const { return slot < entries_.size() && entries_[slot].count > 0; }
  size_t rank(Slot slot) const { return entries_[slot].count - 1; }
  Slot at(size_t rank) const { return slots_[rank]; }
  size_t nbytes() const { return slots_.nbytes() + entries_.nbytes(); }

  // How many are older than this serial.
  size_t count_before(int64_t serial) const {
    const auto is_before = [&](Slot slot) { return table_[slot].serial < serial; };
    return std::partition_point(slots_.begin(), slots_.end(), is_before) - slots_.begin();
  }

  void ranks_to_slots(int64_t* ranks, size_t count) const {
    for (size_t i = 0; i < count; ++i) ranks[i] = slots_[ranks[i]];
  }

  void reserve(const Room& room) {
    slots_.reserve(room.pinned);
    if (room.pinned > size()) entries_.reserve(room.steps);
  }

  void on_insert(Slot slot) {
    if (!table_[slot].is(kPinned)) return;
    slots_.push_back(slot);
    entries_.grow(slot + 1);
    entries_[slot] = {static_cast<uint32_t>(size()),
                      static_cast<Slot>((slot + 1) % slots_.max_size())};
  }

  // The first slot from `start` on, cyclically, that is not pinned. There must be one.
  Slot next_unpinned(Slot start) const {
    Slot found = start;
    while (contains(found)) found = entries_[found].skip;
    while (start != found) start = std::exchange(entries_[start].skip, found);
    return found;
  }

  void clear() {
    slots_.clear();
    entries_.clear();
  }

 private:
  struct Entry {
    uint32_t count;  // Its rank plus one, so that zero bytes mean not pinned.
    Slot skip;
  };

  const StepTable& table_;
  PagedArray<Slot> slots_;
  mutable PagedArray<Entry> entries_;  // A search shortens the skips that it follows.
};

}  // namespace ecore::replay

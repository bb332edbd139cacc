// Prioritized eviction: the oldest of a few steps drawn in proportion to p**-alpha.
//
// Layout: a sum tree of those masses by slot. Steps with p = 0 would have infinite mass, so they
// queue by age instead, and go first. Pinned steps are in neither. All of it is derived state.
// Complexity: O(log n) an update, and O(candidates * log n) an eviction.
#pragma once

#include <set>
#include <utility>
#include <vector>

#include "replay/draws.hpp"
#include "replay/power.hpp"
#include "replay/step_table.hpp"

namespace ecore::replay {

class PrioritizedEviction {
 public:
  PrioritizedEviction(const StepTable& table, double alpha, size_t candidates)
      : table_(table), masses_(table.capacity()), alpha_(alpha), candidates_(candidates) {}

  size_t nbytes() const { return masses_.nbytes() + worthless_.size() * kSetNodeBytes; }

  void set(Slot slot, double priority) {
    if (table_[slot].is(kPinned)) return masses_.set(slot, 0);
    if (priority == 0) {
      worthless_.insert(aged(slot));
    } else {
      forget(slot);
    }
    masses_.set(slot, priority == 0 ? 0 : power(priority, -alpha_));
  }

  // Call it before the slot's step changes, and set() afterwards.
  void forget(Slot slot) {
    if (!worthless_.empty()) worthless_.erase(aged(slot));
  }

  // `count` distinct slots, of which there must be that many unpinned.
  std::vector<int64_t> candidates(Random& random, size_t count) {
    std::vector<int64_t> slots(count);
    size_t found = 0;
    for (auto it = worthless_.begin(); it != worthless_.end() && found < count; ++it) {
      slots[found++] = it->second;
    }
    draw_distinct(random, masses_, slots.data() + found, count - found);
    return slots;
  }

  Slot victim(Random& random, size_t unpinned) {
    if (!worthless_.empty()) return worthless_.begin()->second;
    const std::vector<int64_t> slots = candidates(random, std::min(candidates_, unpinned));
    for (int64_t slot : slots) touch(&table_[slot]);
    return *std::min_element(slots.begin(), slots.end(),
                             [this](Slot a, Slot b) { return aged(a) < aged(b); });
  }

  void clear() {
    masses_.clear();
    worthless_.clear();
  }

 private:
  using Aged = std::pair<int64_t, Slot>;
  static constexpr size_t kSetNodeBytes = 64;

  Aged aged(Slot slot) const { return {int64_t{table_[slot].serial}, slot}; }

  const StepTable& table_;
  SumTree masses_;
  std::set<Aged> worthless_;
  double alpha_;
  size_t candidates_;
};

}  // namespace ecore::replay

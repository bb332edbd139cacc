// Prioritized eviction: the oldest of a few steps drawn in proportion to p**-alpha.
//
// Layout: a sum tree of those masses by slot. Steps with p = 0 would have infinite mass, so they
// queue by age instead, and go first. Pinned steps are in neither. All of it is derived state.
// Complexity: O(log n) an update, and O(candidates * log n) an eviction.
#pragma once

#include <set>
#include <utility>
#include <vector>

#include "replay/options.hpp"
#include "replay/policies/policy.hpp"
#include "replay/samplers/draws.hpp"
#include "replay/samplers/power.hpp"
#include "replay/step_table.hpp"

namespace ecore::replay {

class PrioritizedEviction : public Policy {
 public:
  PrioritizedEviction(const Settings& settings, const StepTable& table)
      : table_(table),
        masses_(table.capacity()),
        alpha_(settings.number("alpha")),
        candidates_(settings.number("candidates")),
        channel_(settings.number("channel")) {}

  // The channel whose priorities it follows.
  size_t channel() const { return channel_; }
  size_t usual_count(size_t unpinned) const { return std::min(candidates_, unpinned); }
  size_t nbytes() const { return masses_.nbytes() + zero_priority_.size() * kSetNodeBytes; }

  void set(Slot slot, double priority) {
    if (table_[slot].is(kPinned)) return masses_.set(slot, 0);
    if (priority == 0) {
      zero_priority_.insert(aged(slot));
    } else {
      on_remove(slot);
    }
    masses_.set(slot, priority == 0 ? 0 : power(priority, -alpha_));
  }

  void on_remove(Slot slot) {
    if (!zero_priority_.empty()) zero_priority_.erase(aged(slot));
  }

  // Draws `count` distinct slots. At least that many steps must be unpinned.
  std::vector<int64_t> candidates(Random& random, size_t count) {
    std::vector<int64_t> slots(count);
    size_t found = 0;
    for (auto it = zero_priority_.begin(); it != zero_priority_.end() && found < count; ++it) {
      slots[found++] = it->second;
    }
    draw_distinct(random, masses_, slots.data() + found, count - found);
    return slots;
  }

  Slot victim(Random& random, size_t unpinned) {
    if (!zero_priority_.empty()) return zero_priority_.begin()->second;
    const std::vector<int64_t> slots = candidates(random, usual_count(unpinned));
    for (int64_t slot : slots) load_line(&table_[slot]);
    return *std::min_element(slots.begin(), slots.end(),
                             [this](Slot a, Slot b) { return aged(a) < aged(b); });
  }

  void clear() {
    masses_.clear();
    zero_priority_.clear();
  }

 private:
  using Aged = std::pair<int64_t, Slot>;
  static constexpr size_t kSetNodeBytes = 64;

  Aged aged(Slot slot) const { return {int64_t{table_[slot].serial}, slot}; }

  const StepTable& table_;
  SumTree masses_;
  std::set<Aged> zero_priority_;
  double alpha_;
  size_t candidates_;
  size_t channel_;
};

}  // namespace ecore::replay

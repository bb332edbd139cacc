// Prioritized eviction: the oldest of a few steps drawn in proportion to p**-alpha.
//
// Layout: a sum tree of those masses by slot. Steps with p = 0 would have infinite mass, so they
// queue by age instead, and go first. Pinned steps are in neither. All of it is derived state.
// Complexity: O(log n) an update, and O(candidates * log n) an eviction.
#pragma once

#include <vector>

#include "replay/options.hpp"
#include "replay/policies/oldest_first.hpp"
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
        zero_priority_(table),
        alpha_(settings.number("alpha")),
        candidates_(settings.number("candidates")),
        channel_(settings.number("channel")) {}

  // The channel whose priorities it follows.
  size_t channel() const { return channel_; }
  size_t usual_count(size_t unpinned) const { return std::min(candidates_, unpinned); }
  size_t nbytes() const { return masses_.nbytes() + zero_priority_.nbytes(); }

  void reserve(const Room& room) {
    masses_.reserve(room.steps);
    zero_priority_.reserve(room.steps);
    if (room.steps < table_.capacity() || drawn_.size() >= usual_count(room.steps)) return;
    scratch_.reset(usual_count(room.steps));
    drawn_.resize(usual_count(room.steps));
  }

  void set(Slot slot, double priority) {
    masses_.set(slot, queue_or_weigh(slot, priority) ? power(priority, -alpha_) : 0);
  }

  // The same for up to kDrawBlock steps. The last duplicate wins.
  void set(const int64_t* slots, const double* priorities, size_t count) {
    double masses[kDrawBlock];
    power(priorities, -alpha_, masses, count);
    for (size_t i = 0; i < count; ++i) {
      if (!queue_or_weigh(slots[i], priorities[i])) masses[i] = 0;
    }
    masses_.set(slots, masses, count);
  }

  void on_remove(Slot slot) { zero_priority_.erase(slot); }

  // Draws `count` distinct slots. At least that many steps must be unpinned.
  std::vector<int64_t> candidates(Random& random, size_t count) {
    std::vector<int64_t> slots(count);
    DistinctScratch scratch;
    size_t found = 0;
    for (; !zero_priority_.empty() && found < count; ++found) {
      zero_priority_.erase(slots[found] = zero_priority_.oldest());
    }
    for (size_t i = 0; i < found; ++i) zero_priority_.insert(slots[i]);
    draw_distinct(random, masses_, slots.data() + found, count - found, scratch);
    return slots;
  }

  Slot victim(Random& random, size_t unpinned) {
    if (!zero_priority_.empty()) return zero_priority_.oldest();
    const size_t count = usual_count(unpinned);
    draw_distinct(random, masses_, drawn_.data(), count, scratch_);
    for (size_t i = 0; i < count; ++i) load_line(&table_[drawn_[i]]);
    return *std::min_element(drawn_.begin(), drawn_.begin() + count,
                             [this](Slot a, Slot b) { return table_.is_older(a, b); });
  }

  void clear() {
    masses_.clear();
    zero_priority_.clear();
  }

 private:
  // Keeps the queue of steps with p = 0 true, and returns whether this step has a mass instead.
  bool queue_or_weigh(Slot slot, double priority) {
    if (table_[slot].is(kPinned)) return false;
    priority == 0 ? zero_priority_.insert(slot) : zero_priority_.erase(slot);
    return priority != 0;
  }

  const StepTable& table_;
  SumTree masses_;
  OldestFirst zero_priority_;
  std::vector<int64_t> drawn_;  // This and the next let victim() work without taking memory.
  DistinctScratch scratch_;
  double alpha_;
  size_t candidates_;
  size_t channel_;
};

}  // namespace ecore::replay

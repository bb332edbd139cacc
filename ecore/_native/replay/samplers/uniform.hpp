// Draws every stored step equally often. It holds nothing, and a draw is O(1).
#pragma once

#include "replay/samplers/sampler.hpp"

namespace ecore::replay {

class UniformSampler : public Sampler {
 public:
  static constexpr const char* kKind = "uniform";
  static constexpr size_t kProposalCost = 1;
  static constexpr bool kTakesRuns = true;

  UniformSampler(const Settings& settings, StoredSteps steps)
      : Sampler(steps), how_(draw_setting(settings)) {}

  void draw(Random& random, const DrawOptions& wanted, int64_t* slots) {
    const size_t available = steps_.size(wanted.pinned_only);
    if (how_ == Draw::distinct) require_distinct(wanted.count, available);
    draw_uniform(random, available, how_, slots, wanted.count);
    if (wanted.pinned_only) steps_.pinned->ranks_to_slots(slots, wanted.count);
  }

  bool is_distinct() const { return how_ == Draw::distinct; }

  bool propose(Random& random, SlotRange range, bool pinned_only, int64_t* slots,
               size_t count) const {
    draw_uniform(random, pinned_only ? steps_.size(true) : range.size, Draw::independent, slots,
                 count);
    if (pinned_only) {
      steps_.pinned->ranks_to_slots(slots, count);
    } else {
      for (size_t i = 0; i < count; ++i) slots[i] = range.at(slots[i], steps_.table.size());
    }
    return true;
  }

 private:
  Draw how_;
};

}  // namespace ecore::replay

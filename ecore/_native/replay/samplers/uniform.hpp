// Draws every stored step equally often. It holds nothing, and a draw is O(1).
#pragma once

#include "replay/samplers/sampler.hpp"

namespace ecore::replay {

class UniformSampler : public Sampler {
 public:
  static constexpr const char* kKind = "uniform";

  UniformSampler(const Settings& settings, StoredSteps steps)
      : Sampler(steps), how_(draw_setting(settings)) {}

  void draw(Random& random, const DrawOptions& wanted, int64_t* slots, float*) {
    const size_t available = steps_.size(wanted.pinned_only);
    if (how_ == Draw::distinct) require_distinct(wanted.count, available);
    draw_uniform(random, available, how_, slots, wanted.count);
    if (wanted.pinned_only) steps_.pinned->ranks_to_slots(slots, wanted.count);
  }

 private:
  Draw how_;
};

}  // namespace ecore::replay

// Hindsight: which drawn steps get a new goal, and which step of their episode supplies it.
//
// Complexity: O(1) a step.
#pragma once

#include "replay/options.hpp"
#include "replay/policies/episodes.hpp"

namespace ecore::replay {

class Hindsight {
 public:
  Hindsight(const Settings& settings, const Episodes& episodes)
      : episodes_(episodes),
        probability_(settings.number("probability")),
        strategy_(settings.is("strategy", "future")  ? Among::future
                  : settings.is("strategy", "final") ? Among::final
                                                     : Among::episode) {}

  // For each step that it chooses, gives its position in the batch, its slot, and the slot of the
  // step whose outcome becomes its goal. Returns how many it chose.
  size_t draw(Random& random, const int64_t* slots, size_t count, int64_t* positions,
              int64_t* starts, int64_t* goals) const {
    size_t chosen = 0;
    for (size_t i = 0; i < count; ++i) {
      positions[chosen] = i;
      chosen += random.uniform() < probability_;
    }
    for (size_t j = 0; j < chosen; ++j) {
      starts[j] = slots[positions[j]];
      goals[j] = episodes_.draw(random, starts[j], strategy_);
    }
    return chosen;
  }

 private:
  const Episodes& episodes_;
  double probability_;
  Among strategy_;
};

}  // namespace ecore::replay

// Decides whether new steps must wait for the learner.
#pragma once

#include <cmath>

#include "replay/buffer.hpp"

namespace ecore::replay {

struct InsertLimit {
  double head_start = INFINITY;  // By default nothing waits.
  double inserts_per_sample = 0;

  bool is_reached(const Buffer& buffer) const {
    const Counters& counts = buffer.counts();
    // An empty buffer cannot be sampled, so waiting on one would never end.
    return counts.inserts >= head_start + inserts_per_sample * counts.samples && buffer.size() > 0;
  }

  bool holds(const Buffer& buffer, const Steps& steps) const {
    return is_reached(buffer) && steps.count > 0 && !steps.pinned;
  }
};

}  // namespace ecore::replay

// Lists the stored steps run by run. A run is an unbroken stretch of one episode.
//
// Complexity: O(n), or O(n log n) if the slots are not a plain ring's.
#pragma once

#include "replay/buffer.hpp"

namespace ecore::replay {

// Writes size() handles, the oldest run's first, and returns where each run ends among them.
inline std::vector<int64_t> list_runs(const Buffer& buffer, int64_t* handles) {
  const StepTable& table = buffer.table;
  const auto opens = [](const Step& step) { return step.is(kFirst) || step.previous == kNoSlot; };
  std::vector<int64_t> ends;
  int64_t count = 0;
  for (Slot slot : table.by_age(opens)) {
    for (;; slot = table[slot].next) {
      handles[count++] = table.handle(slot);
      if (!table[slot].is(kContinues)) break;
    }
    ends.push_back(count);
  }
  return ends;
}

}  // namespace ecore::replay

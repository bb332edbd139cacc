// What a buffer tells each of its policies. A policy hides the hooks that it needs.
#pragma once

#include <cstddef>

#include "replay/step.hpp"

namespace ecore::replay {

struct Policy {
  void on_insert(Slot) {}  // The slot holds a new step, which is linked already.
  void on_remove(Slot) {}  // The slot's step is about to go. It is still as it was.
  void clear() {}
  size_t nbytes() const { return 0; }
};

}  // namespace ecore::replay

// What a buffer tells each of its policies. A policy defines again the hooks that it needs.
#pragma once

#include <cstddef>

#include "replay/step.hpp"

namespace ecore::replay {

// What the next inserts may need.
struct Room {
  size_t inserts;
  size_t steps;   // How many will then be stored.
  size_t pinned;  // How many of those will be pinned.
};

// Only reserve() may throw. It changes nothing that a user can see, and takes all the memory that
// the other hooks need for these inserts.
struct Policy {
  void reserve(const Room&) {}
  void on_insert(Slot) {}  // The slot holds a new step, which is linked already.
  void on_remove(Slot) {}  // The slot's step is about to go. It is still as it was.
  void clear() {}
  size_t nbytes() const { return 0; }
};

// A kNN index of the steps. Its hooks are virtual, so that only step_index.hpp needs to know of the
// backends. It also hears on_insert() for a stored step whose key was overwritten.
struct IndexPolicy : Policy {
  virtual ~IndexPolicy() = default;
  virtual void reserve(const Room&) = 0;
  virtual void on_insert(Slot) = 0;
  virtual void clear() = 0;
};

}  // namespace ecore::replay

// A set of stored steps that gives up its oldest, and needs no memory once reserved.
//
// Layout: a binary heap of slots by (serial, slot), and each member's place in it.
// Complexity: O(log n) to insert or erase.
#pragma once

#include "replay/step_table.hpp"

namespace ecore::replay {

class OldestFirst {
 public:
  explicit OldestFirst(const StepTable& table)
      : table_(table), heap_(table.capacity()), places_(table.capacity()) {}

  bool empty() const { return heap_.empty(); }
  Slot oldest() const { return heap_[0]; }
  size_t nbytes() const { return heap_.nbytes() + places_.nbytes(); }

  void reserve(size_t steps) {
    heap_.reserve(steps);
    places_.grow(steps);
  }

  void insert(Slot slot) {
    if (places_[slot] != 0) return;
    heap_.push_back(slot);
    settle(heap_.size() - 1, slot);
  }

  void erase(Slot slot) {
    if (empty() || places_[slot] == 0) return;
    const size_t at = std::exchange(places_[slot], 0) - 1;
    const Slot last = heap_.pop_back();
    if (last != slot) settle(at, last);
  }

  void clear() {
    heap_.clear();
    places_.clear();
  }

 private:
  // Moves the hole at `at` up or down to where the slot belongs, and puts it there.
  void settle(size_t at, Slot slot) {
    for (; at > 0 && table_.is_older(slot, heap_[(at - 1) / 2]); at = (at - 1) / 2) {
      put(at, heap_[(at - 1) / 2]);
    }
    for (size_t child; (child = 2 * at + 1) < heap_.size(); at = child) {
      child += child + 1 < heap_.size() && table_.is_older(heap_[child + 1], heap_[child]);
      if (table_.is_older(slot, heap_[child])) break;
      put(at, heap_[child]);
    }
    put(at, slot);
  }

  void put(size_t at, Slot slot) {
    heap_[at] = slot;
    places_[slot] = at + 1;
  }

  const StepTable& table_;
  PagedArray<Slot> heap_;
  PagedArray<uint32_t> places_;  // Each slot's index in the heap plus one, or 0.
};

}  // namespace ecore::replay

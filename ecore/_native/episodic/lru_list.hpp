// The order in which a table's slots were last used, and the holes that removals have left.
//
// Layout: a doubly linked list threaded through one array, 8 bytes a slot. The holes form a stack,
// threaded through the same array.
// Invariant: each slot below extent() is either in the list or on the stack.
// Complexity: O(1) for every operation.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/paged_array.hpp"

namespace ecore::episodic {

using Slot = int32_t;
inline constexpr Slot kNoSlot = -1;

class LruList {
 public:
  explicit LruList(size_t capacity) : links_(capacity, Addresses::once_large) {}

  size_t size() const { return size_; }
  size_t extent() const { return links_.size(); }
  size_t nbytes() const { return links_.nbytes(); }
  Slot oldest() const { return oldest_; }
  Slot newer(Slot slot) const { return links_[slot].newer; }

  // The holes, in the order in which add() takes them. kNoSlot ends them.
  Slot first_hole() const { return first_hole_; }
  Slot next_hole(Slot hole) const { return links_[hole].newer; }

  void reserve(size_t count) { links_.reserve(count); }

  // Makes the latest hole, or else the slot extent(), the newest.
  Slot add() {
    Slot slot = first_hole_;
    if (slot == kNoSlot) {
      slot = static_cast<Slot>(extent());
      links_.grow(extent() + 1);
    } else {
      first_hole_ = next_hole(slot);
    }
    link_newest(slot);
    ++size_;
    return slot;
  }

  void touch(Slot slot) {
    if (slot == newest_) return;
    unlink(slot);
    link_newest(slot);
  }

  void remove(Slot slot) {
    unlink(slot);
    --size_;
    push_hole(slot);
  }

  // The slot must be neither in the list nor a hole. Loading pushes each slot below its extent.
  void push_hole(Slot slot) {
    links_.grow(static_cast<size_t>(slot) + 1);
    links_[slot] = {kNoSlot, first_hole_};
    first_hole_ = slot;
  }

  void clear() {
    links_.clear();
    oldest_ = newest_ = first_hole_ = kNoSlot;
    size_ = 0;
  }

 private:
  struct Link {
    Slot older;
    Slot newer;
  };

  void unlink(Slot slot) {
    const Link link = links_[slot];
    (link.newer == kNoSlot ? newest_ : links_[link.newer].older) = link.older;
    (link.older == kNoSlot ? oldest_ : links_[link.older].newer) = link.newer;
  }

  void link_newest(Slot slot) {
    links_[slot] = {newest_, kNoSlot};
    (newest_ == kNoSlot ? oldest_ : links_[newest_].newer) = slot;
    newest_ = slot;
  }

  PagedArray<Link> links_;
  Slot oldest_ = kNoSlot;
  Slot newest_ = kNoSlot;
  Slot first_hole_ = kNoSlot;
  size_t size_ = 0;
};

}  // namespace ecore::episodic

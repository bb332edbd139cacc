// The order in which a table's slots were last used, and the holes that removals have left.
//
// Layout: a doubly linked ring threaded through one array, 8 bytes a slot. The array starts with
// the link of kNoSlot, which lies between the newest and the oldest, so that the ends need no
// branch. The holes form a stack, threaded through the same array.
// Invariant: each slot below extent() is either in the list or on the stack.
// Complexity: O(1) for every operation.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/paged_array.hpp"
#include "knn/key_store.hpp"

namespace ecore::episodic {

using Slot = int32_t;
inline constexpr Slot kNoSlot = -1;

class LruList {
 public:
  explicit LruList(size_t capacity) : links_(capacity + 1, Addresses::once_large) {}

  size_t size() const { return size_; }
  size_t extent() const { return links_.size() - !links_.empty(); }
  size_t nbytes() const { return links_.nbytes(); }
  Slot oldest() const { return size_ > 0 ? newer(kNoSlot) : kNoSlot; }
  Slot newer(Slot slot) const { return links_[slot + 1].newer; }

  // The holes, in the order in which add() takes them. kNoSlot ends them.
  Slot first_hole() const { return first_hole_; }
  Slot next_hole(Slot hole) const { return newer(hole); }

  void fetch() const { prefetch(links_.data()); }
  void reserve(size_t count) { links_.reserve(count + 1); }

  // Makes the latest hole, or else the slot extent(), the newest.
  Slot add() {
    Slot slot = first_hole_;
    if (slot == kNoSlot) {
      slot = static_cast<Slot>(extent());
      cover(slot);
    } else {
      first_hole_ = next_hole(slot);
    }
    link_newest(&slot, 1);
    ++size_;
    return slot;
  }

  void touch(Slot slot) { touch_backwards(&slot, 1); }

  // Touches distinct slots, from the last to the first.
  template <class Integer>
  void touch_backwards(const Integer* slots, size_t count) {
    if (count == 0) return;
    if (count == size_) {
      link(kNoSlot) = {kNoSlot, kNoSlot};
    } else {
      for (size_t i = 0; i < count; ++i) unlink(static_cast<Slot>(slots[i]));
    }
    link_newest(slots, count);
  }

  void remove(Slot slot) {
    unlink(slot);
    --size_;
    push_hole(slot);
  }

  // The slot must be neither in the list nor a hole. Loading pushes each slot below its extent.
  void push_hole(Slot slot) {
    cover(slot);
    link(slot) = {kNoSlot, first_hole_};
    first_hole_ = slot;
  }

  void clear(knn::Room room) {
    knn::clear_array(links_, room);
    first_hole_ = kNoSlot;
    size_ = 0;
  }

 private:
  struct Link {
    Slot older;
    Slot newer;
  };

  Link& link(Slot slot) { return links_[slot + 1]; }

  void cover(Slot slot) {
    links_.grow(static_cast<size_t>(slot) + 2);
    if (size_ == 0) link(kNoSlot) = {kNoSlot, kNoSlot};
  }

  void unlink(Slot slot) {
    // Read as one word, a link would wait for the stores that have just changed half of it.
    const Slot older = link(slot).older, newer = link(slot).newer;
    link(newer).older = older;
    link(older).newer = newer;
  }

  // The first of the slots becomes the newest.
  template <class Integer>
  void link_newest(const Integer* slots, size_t count) {
    Slot newest = link(kNoSlot).older;
    while (count-- > 0) {
      const auto slot = static_cast<Slot>(slots[count]);
      link(slot).older = newest;
      newest = link(newest).newer = slot;
    }
    link(newest).newer = kNoSlot;
    link(kNoSlot).older = newest;
  }

  PagedArray<Link> links_;
  Slot first_hole_ = kNoSlot;
  size_t size_ = 0;
};

}  // namespace ecore::episodic

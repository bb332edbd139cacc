// The order in which a table's slots were last used.
//
// Layout: a doubly linked list threaded through one array, 8 bytes a slot.
// Invariant: the list holds exactly the slots below size(), from oldest() to the newest.
// Complexity: append, touch and oldest are O(1).
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/paged_array.hpp"

namespace ecore::episodic {

using Slot = int32_t;
inline constexpr Slot kNoSlot = -1;

class LruList {
 public:
  explicit LruList(size_t capacity) : links_(capacity) {}

  size_t size() const { return links_.size(); }
  size_t nbytes() const { return links_.nbytes(); }
  Slot oldest() const { return oldest_; }
  Slot newer(Slot slot) const { return links_[slot].newer; }

  void reserve(size_t count) { links_.reserve(count); }

  // Adds the slot size() as the newest.
  Slot append() {
    const auto slot = static_cast<Slot>(size());
    links_.grow(size() + 1);
    link_newest(slot);
    return slot;
  }

  void touch(Slot slot) {
    if (slot == newest_) return;
    const Link link = links_[slot];
    links_[link.newer].older = link.older;
    (link.older == kNoSlot ? oldest_ : links_[link.older].newer) = link.newer;
    link_newest(slot);
  }

  void clear() {
    links_.clear();
    oldest_ = newest_ = kNoSlot;
  }

 private:
  struct Link {
    Slot older;
    Slot newer;
  };

  void link_newest(Slot slot) {
    links_[slot] = {newest_, kNoSlot};
    (newest_ == kNoSlot ? oldest_ : links_[newest_].newer) = slot;
    newest_ = slot;
  }

  PagedArray<Link> links_;
  Slot oldest_ = kNoSlot;
  Slot newest_ = kNoSlot;
};

}  // namespace ecore::episodic

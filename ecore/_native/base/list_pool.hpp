// Many short growable lists, packed into a few large arrays.
//
// Against one heap block per list, this wastes no bytes on headers and gets huge pages, which
// matter when lists are visited in no order.
//
// Layout: a list's room is a block of a power of two of items, cut from the newest slab. A freed
// block joins the chain of its size, linked through its own first bytes, and is used again.
// Invariant: a List of zero bytes is empty. A list is more than an eighth full after `shrink`, so
// memory follows the most items held at once, and not how many have come and gone.
// Complexity: O(1) amortised per item.
#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/paged_array.hpp"

namespace ecore {

template <class Item>
struct List {
  Item* items;
  uint32_t size, room;

  Item* begin() const { return items; }
  Item* end() const { return items + size; }
  Item& back() const { return (*this)[size - 1]; }
  Item& operator[](size_t i) const {
    assert(i < size);
    return items[i];
  }

  // The list must have room.
  Item& push_back(const Item& item) { return (*this)[size++] = item; }
};

template <class Item>
class ListPool {
 public:
  size_t nbytes() const {
    size_t total = 0;
    for (const auto& slab : slabs_) total += slab.nbytes();
    return total;
  }

  // After this, `count` calls to make_room() cannot fail, if all are for one list or for new lists.
  void reserve_pushes(size_t count) { reserve(2 * largest_room_ + 4 * count); }

  // After this, calls to make_room() that take up to this many items in all cannot fail.
  void reserve(size_t items) {
    make_available(items);
    promised_ = items;
  }

  // Makes room for one more item.
  void make_room(List<Item>& list) {
    if (list.size < list.room) return;
    if (list.room > UINT32_MAX / 2) throw std::bad_alloc();
    move(list, std::max(kMinRoom, 2 * list.room));
  }

  // Gives back the room of a list that has lost most of its items. It cannot fail.
  void shrink(List<Item>& list) {
    if (list.size == 0) {
      release(list);
    } else if (list.size <= list.room / 8) {
      try {
        make_available(promised_ + list.room / 4);
        move(list, list.room / 4);
      } catch (const std::bad_alloc&) {
        // The list keeps its larger block.
      }
    }
  }

  void release(List<Item>& list) {
    if (list.room > 0) {
      Item*& first = chain(list.room);
      std::memcpy(static_cast<void*>(list.items), &first, sizeof first);
      first = list.items;
    }
    list = {};
  }

 private:
  // A free block must hold a link.
  static constexpr uint32_t kMinRoom = sizeof(Item) < sizeof(Item*) ? 2 : 1;
  static constexpr size_t kFirstSlabItems = 256;
  static constexpr size_t kLargestSlabItems = size_t{1} << 24;

  Item*& chain(uint32_t room) { return free_blocks_[lowest_bit(room)]; }

  void move(List<Item>& list, uint32_t room) {
    const List<Item> moved{allocate(room), list.size, room};
    std::copy(list.begin(), list.end(), moved.items);
    release(list);
    list = moved;
    largest_room_ = std::max<size_t>(largest_room_, room);
  }

  // Commits this many unused items in the newest slab.
  void make_available(size_t room) {
    if (!slabs_.empty() && slabs_.back().size() + room <= slabs_.back().max_size()) {
      return slabs_.back().reserve(slabs_.back().size() + room);
    }
    const size_t items = slabs_.empty() ? kFirstSlabItems : 16 * slabs_.back().max_size();
    // Twice the room lets the same reservation be made again after some of it is used.
    PagedArray<Item> slab(std::max(std::min(items, kLargestSlabItems), 2 * room));
    slab.reserve(room);
    slabs_.push_back(std::move(slab));
  }

  Item* allocate(uint32_t room) {
    if (Item* const block = chain(room)) {
      std::memcpy(&chain(room), block, sizeof(Item*));
      return block;
    }
    make_available(room);
    PagedArray<Item>& slab = slabs_.back();
    slab.grow(slab.size() + room);
    return slab.end() - room;
  }

  std::vector<PagedArray<Item>> slabs_;
  std::array<Item*, 32> free_blocks_{};
  size_t largest_room_ = 0;
  size_t promised_ = 0;  // What the last reserve() asked for, which shrink() must leave alone.
};

}  // namespace ecore

// Finds the slot that holds a given key or id, without a search.
//
// Layout: open addressing with linear probing over (32-bit hash, slot) cells, at most half full.
// The keys themselves stay with the caller, who passes `holds(slot)` to compare them.
// Invariant: of several slots with equal keys, the lowest is in the cells and the others wait in
// an ordered set. So a lookup does not depend on the order of past writes, and agrees with a search
// ranked by (distance, slot); and a million equal keys make no long probe.
// Complexity: O(1) expected, plus O(log duplicates) for a key that has duplicates. Erasing shifts
// cells back and leaves no tombstones, so churn does not slow it down.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <set>
#include <utility>
#include <vector>

#include "episodic/lru_list.hpp"

namespace ecore::episodic {

inline uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 32)) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 29)) * 0xbf58476d1ce4e5b9;
  return x ^ (x >> 32);
}

inline uint32_t hash_id(int64_t id) {
  return static_cast<uint32_t>(scramble(static_cast<uint64_t>(id)));
}

// Equal keys hash alike, so -0.0 counts as 0.0. The terms are independent, and so overlap.
inline uint32_t hash_key(const float* key, size_t dim) {
  const auto bits = [key](size_t i) -> uint64_t {
    uint32_t word;
    std::memcpy(&word, key + i, sizeof word);
    return word == 0x80000000u ? 0 : word;
  };
  uint64_t sum = dim % 2 ? scramble(bits(dim - 1)) : 0;
  uint64_t position = 0;
  for (size_t i = 0; i + 1 < dim; i += 2) {
    position += 0xd1b54a32d192ed03;
    sum += scramble((bits(i) << 32 | bits(i + 1)) + position);
  }
  return static_cast<uint32_t>(scramble(sum));
}

class SlotHash {
 public:
  size_t nbytes() const {
    constexpr size_t kSetNodeBytes = 48;
    return cells_.capacity() * sizeof(Cell) +
           (shadowed_.size() + spare_nodes_.size()) * kSetNodeBytes;
  }

  // Makes room for `count` distinct keys in all, and for the next `inserts`, which then cannot
  // fail.
  void reserve(size_t count, size_t inserts) {
    if (spare_nodes_.size() > 2 * inserts + kMaxIdleNodes) spare_nodes_.resize(inserts);
    while (spare_nodes_.size() < inserts) spare_nodes_.push_back(Shadowed{{0, 0}}.extract({0, 0}));
    if (2 * count <= cells_.size()) return;
    size_t length = 16;
    while (length < 2 * count) length *= 2;
    const std::vector<Cell> old = std::exchange(cells_, std::vector<Cell>(length));
    for (const Cell& cell : old) {
      if (cell.slot != kNoSlot) cells_[probe(cell.hash, [](Slot) { return false; })] = cell;
    }
  }

  template <class Holds>
  Slot find(uint32_t hash, Holds holds) const {
    return cells_.empty() ? kNoSlot : cells_[probe(hash, holds)].slot;
  }

  template <class Holds>
  void insert(uint32_t hash, Slot slot, Holds holds) {
    Cell& cell = cells_[probe(hash, holds)];
    if (cell.slot == kNoSlot) {
      cell = {hash, slot};
    } else if (cell.slot < slot) {
      shadow(hash, slot);
    } else {
      shadow(hash, cell.slot);
      cell.slot = slot;
    }
  }

  // `holds` tells which other slots have the key that `slot` is giving up.
  template <class Holds>
  void erase(uint32_t hash, Slot slot, Holds holds) {
    const size_t at = probe(hash, [slot](Slot other) { return other == slot; });
    if (cells_[at].slot == kNoSlot) {
      shadowed_.erase({hash, slot});
      return;
    }
    auto twin = shadowed_.lower_bound({hash, 0});
    for (; twin != shadowed_.end() && twin->first == hash; ++twin) {
      if (!holds(twin->second)) continue;
      cells_[at].slot = twin->second;
      shadowed_.erase(twin);
      return;
    }
    close_gap(at);
  }

  void clear() {
    cells_ = std::vector<Cell>();
    shadowed_.clear();
    spare_nodes_ = std::vector<Shadowed::node_type>();
  }

 private:
  using Shadowed = std::set<std::pair<uint32_t, Slot>>;
  static constexpr size_t kMaxIdleNodes = 4096;

  struct Cell {
    uint32_t hash = 0;
    Slot slot = kNoSlot;
  };

  // The cell that has the key, or else the empty one where it belongs.
  template <class Holds>
  size_t probe(uint32_t hash, Holds holds) const {
    const size_t mask = cells_.size() - 1;
    for (size_t at = hash & mask;; at = (at + 1) & mask) {
      const Cell& cell = cells_[at];
      if (cell.slot == kNoSlot || (cell.hash == hash && holds(cell.slot))) return at;
    }
  }

  void shadow(uint32_t hash, Slot slot) {
    spare_nodes_.back().value() = {hash, slot};
    shadowed_.insert(std::move(spare_nodes_.back()));
    spare_nodes_.pop_back();
  }

  void close_gap(size_t gap) {
    const size_t mask = cells_.size() - 1;
    for (size_t at = (gap + 1) & mask; cells_[at].slot != kNoSlot; at = (at + 1) & mask) {
      const bool probe_crosses_gap = ((at - cells_[at].hash) & mask) >= ((at - gap) & mask);
      if (!probe_crosses_gap) continue;
      cells_[gap] = cells_[at];
      gap = at;
    }
    cells_[gap] = Cell{};
  }

  std::vector<Cell> cells_;
  Shadowed shadowed_;
  std::vector<Shadowed::node_type> spare_nodes_;
};

}  // namespace ecore::episodic

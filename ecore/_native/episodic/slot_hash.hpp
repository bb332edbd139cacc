// Finds the slot that holds a given key or id, without a search.
//
// Layout: open addressing with linear probing over (32-bit hash, slot) cells, at most half full.
// The keys themselves stay with the caller, who passes `holds(slot)` to compare them.
// Invariant: of several slots with equal keys, the lowest is in the cells and the others wait in
// an ordered set. So a lookup does not depend on the order of past writes, and agrees with a search
// ranked by (distance, slot); and a million equal keys make no long probe.
// When the cells double, the old ones stay, and each later reservation moves some across.
// Complexity: O(1) expected, plus O(log duplicates) for a key that has duplicates. Erasing shifts
// cells back and leaves no tombstones, so churn does not slow it down.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <set>
#include <utility>
#include <vector>

#include "episodic/lru_list.hpp"
#include "knn/vectors.hpp"

namespace ecore::episodic {

ECORE_INLINE uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 32)) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 29)) * 0xbf58476d1ce4e5b9;
  return x ^ (x >> 32);
}

inline uint32_t hash_id(int64_t id) {
  return static_cast<uint32_t>(scramble(static_cast<uint64_t>(id)));
}

// The bits of one or two floats. Equal keys must hash alike, so -0.0 counts as 0.0.
ECORE_INLINE uint64_t bits_of(const float* values, size_t count) {
  uint64_t both = 0;
  std::memcpy(&both, values, count * sizeof(float));
  const uint64_t low = both & 0xFFFFFFFF, high = both - low;
  return (low == 0x80000000 ? 0 : low) | (high == uint64_t{1} << 63 ? 0 : high);
}

// The terms are independent, and so vectorise.
inline uint32_t hash_key(const float* key, size_t dim) {
  uint64_t sum = dim % 2 ? scramble(bits_of(key + dim - 1, 1)) : 0;
  const auto add_pairs = [&](auto) ECORE_VECTORISED {
    uint64_t position = 0, terms = 0;
    for (size_t pair = 0; pair < dim / 2; ++pair) {
      position += 0xd1b54a32d192ed03;
      terms += scramble(bits_of(key + 2 * pair, 2) + position);
    }
    sum += terms;
  };
  // A key that fills no vector is not worth the call.
  dim < 16 ? add_pairs(knn::Vectors<16>()) : knn::with_vectors(add_pairs);
  return static_cast<uint32_t>(scramble(sum));
}

// One array of cells.
class HashCells {
 public:
  // Zero bytes make an empty cell, so a long array's pages are not touched until they are used.
  struct Cell {
    static Cell of(uint32_t hash, Slot slot) { return {hash, ~slot}; }
    bool empty() const { return inverted == 0; }
    Slot slot() const { return ~inverted; }

    uint32_t hash;
    Slot inverted;
  };

  HashCells() = default;

  // Needs a power of two.
  explicit HashCells(size_t size) : size_(size) {
    may_fail();
    cells_.reset(static_cast<Cell*>(std::calloc(size, sizeof(Cell))));
    if (!cells_) throw std::bad_alloc();
  }

  size_t size() const { return size_; }
  Cell& operator[](size_t at) const { return cells_[at]; }

  // The cell that has the key, or else the empty one where it belongs.
  template <class Holds>
  Cell& probe(uint32_t hash, Holds holds) const {
    for (size_t at = hash & (size_ - 1);; at = (at + 1) & (size_ - 1)) {
      Cell& cell = cells_[at];
      if (cell.empty() || (cell.hash == hash && holds(cell.slot()))) return cell;
    }
  }

  void erase(Cell& cell) {
    const size_t mask = size_ - 1;
    auto gap = static_cast<size_t>(&cell - cells_.get());
    for (size_t at = (gap + 1) & mask; !cells_[at].empty(); at = (at + 1) & mask) {
      const bool probe_crosses_gap = ((at - cells_[at].hash) & mask) >= ((at - gap) & mask);
      if (!probe_crosses_gap) continue;
      cells_[gap] = cells_[at];
      gap = at;
    }
    cells_[gap] = Cell{};
  }

 private:
  struct Free {
    void operator()(Cell* cells) const { std::free(cells); }
  };

  size_t size_ = 0;
  std::unique_ptr<Cell[], Free> cells_;
};

class SlotHash {
 public:
  size_t nbytes() const {
    constexpr size_t kSetNodeBytes = 48;
    return (cells_.size() + old_.size()) * sizeof(Cell) +
           (shadowed_.size() + spare_nodes_.size()) * kSetNodeBytes;
  }

  // Makes room for `count` distinct keys in all, and for the next `inserts`, which then cannot
  // fail.
  void reserve(size_t count, size_t inserts) {
    if (spare_nodes_.size() > 2 * inserts + kMaxIdleNodes) spare_nodes_.resize(inserts);
    while (spare_nodes_.size() < inserts) spare_nodes_.push_back(Shadowed{{0, 0}}.extract({0, 0}));
    if (2 * count > cells_.size()) {
      size_t length = 64;
      while (length < 2 * count) length *= 2;
      HashCells larger(length);
      move_old_cells(old_.size());
      old_ = std::exchange(cells_, std::move(larger));
    }
    if (old_.size() > 0) move_old_cells(kCellsPerMove);
  }

  // Needs a reservation.
  void prefetch_cell(uint32_t hash) const { prefetch(&cells_[hash & (cells_.size() - 1)]); }

  template <class Holds>
  Slot find(uint32_t hash, Holds holds) const {
    return cells_.size() == 0 ? kNoSlot : probe(hash, holds).first.slot();
  }

  template <class Holds>
  void insert(uint32_t hash, Slot slot, Holds holds) {
    Cell& cell = probe(hash, holds).first;
    if (!cell.empty()) shadow(hash, std::max(cell.slot(), slot));
    if (cell.empty() || slot < cell.slot()) cell = Cell::of(hash, slot);
  }

  // `holds` tells which other slots have the key that `slot` is giving up.
  template <class Holds>
  void erase(uint32_t hash, Slot slot, Holds holds) {
    const auto [cell, is_old] = probe(hash, [slot](Slot other) { return other == slot; });
    if (cell.empty()) {
      shadowed_.erase({hash, slot});
      return;
    }
    auto twin = shadowed_.lower_bound({hash, 0});
    for (; twin != shadowed_.end() && twin->first == hash; ++twin) {
      if (!holds(twin->second)) continue;
      cell = Cell::of(hash, twin->second);
      shadowed_.erase(twin);
      return;
    }
    (is_old ? old_ : cells_).erase(cell);
  }

  void clear() { *this = SlotHash(); }

 private:
  using Cell = HashCells::Cell;
  using Shadowed = std::set<std::pair<uint32_t, Slot>>;
  static constexpr size_t kMaxIdleNodes = 4096;
  static constexpr size_t kCellsPerMove = 1024;

  // The cell that has the key, or else the empty one where it belongs; and whether that is old.
  template <class Holds>
  std::pair<Cell&, bool> probe(uint32_t hash, Holds holds) const {
    if (old_.size() > 0) {
      Cell& cell = old_.probe(hash, holds);
      if (!cell.empty()) return {cell, true};
    }
    return {cells_.probe(hash, holds), false};
  }

  // It stops only at an empty cell, or it would cut the probes of the keys that stay.
  void move_old_cells(size_t count) {
    for (const size_t end = moved_ + count; moved_ < old_.size(); ++moved_) {
      Cell& cell = old_[moved_];
      if (cell.empty() && moved_ >= end) return;
      if (!cell.empty()) cells_.probe(cell.hash, [](Slot) { return false; }) = cell;
      cell = Cell{};
    }
    old_ = HashCells();
    moved_ = 0;
  }

  void shadow(uint32_t hash, Slot slot) {
    spare_nodes_.back().value() = {hash, slot};
    shadowed_.insert(std::move(spare_nodes_.back()));
    spare_nodes_.pop_back();
  }

  HashCells cells_, old_;
  size_t moved_ = 0;  // The old cells before this one are empty.
  Shadowed shadowed_;
  std::vector<Shadowed::node_type> spare_nodes_;
};

}  // namespace ecore::episodic

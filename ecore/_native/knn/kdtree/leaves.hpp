// The leaves of every tree in an index: their keys' slots and codes, and each slot's whereabouts.
//
// Each leaf has a grid of its own: see grid.hpp, and layout.hpp for where its codes lie.
// Invariants: a leaf's keys are its first `count`; it holds just the chunks that they need; and
// `radius`, `error` and `outliers` cover every key that it has held since its grid was fitted.
// Complexity: append and erase are O(dim); fill is O(keys dim). Freed chunks and leaves are reused.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/paged_array.hpp"
#include "knn/distance.hpp"
#include "knn/kdtree/grid.hpp"

namespace ecore::knn::kdtree {

using LeafId = uint32_t;
using NodeId = uint32_t;

// A leaf with fewer keys is dissolved, unless its tree has no other or is being emptied.
inline size_t fewest_keys(const Shape& shape) { return shape.leaf_keys * 3 / 16; }

template <class T>
size_t bytes_of(const std::vector<T>& values) {
  return values.capacity() * sizeof(T);
}

struct alignas(kCacheLine) Leaf {
  // Whether its grid and box are due to be fitted again.
  bool stale() const { return writes_left == 0 || outliers > count / 16 + outliers_at_fit; }

  double radius;  // No point is farther from the origin.
  float scale;
  float error;  // No point, once clipped, is more steps than this from its codes.
  NodeId node;
  uint16_t count;
  uint16_t outliers, outliers_at_fit;
  uint16_t writes_left;
  uint8_t tree;
  uint8_t* chunks[kMaxLeafKeys / kMinChunkKeys];
};

class Leaves {
 public:
  struct Place {
    LeafId leaf;
    uint16_t index;
    bool held;
  };

  Leaves(const Shape& shape, size_t capacity)
      : shape_(shape),
        chunk_bytes_(shape.chunk_keys * (shape.code_bytes + sizeof(Slot))),
        chunks_(most_chunks(capacity) * chunk_bytes_),
        places_(capacity) {}

  const Shape& shape() const { return shape_; }
  Leaf& operator[](LeafId id) { return leaves_[id]; }
  const Leaf& operator[](LeafId id) const { return leaves_[id]; }
  const float* origin(LeafId id) const { return &origins_[id * shape_.stride]; }
  Place place(size_t slot) const { return slot < places_.size() ? places_[slot] : Place{}; }

  Slot& slot(const Leaf& leaf, size_t index) const {
    uint8_t* slots = leaf.chunks[chunk_of(index)] + shape_.chunk_keys * shape_.code_bytes;
    return reinterpret_cast<Slot*>(slots)[within_chunk(index)];
  }

  size_t nbytes() const {
    return chunks_.nbytes() + places_.nbytes() + bytes_of(leaves_) + bytes_of(origins_) +
           bytes_of(free_chunks_) + bytes_of(free_leaves_);
  }

  void clear() {
    chunks_.clear();
    places_.clear();
    std::vector<Leaf>().swap(leaves_);
    std::vector<float>().swap(origins_);
    std::vector<uint8_t*>().swap(free_chunks_);
    std::vector<LeafId>().swap(free_leaves_);
  }

  // A leaf with no keys and no grid: fill() comes next.
  LeafId create(uint8_t tree) {
    if (free_leaves_.empty()) {
      free_leaves_.push_back(static_cast<LeafId>(leaves_.size()));
      leaves_.emplace_back();
      origins_.resize(leaves_.size() * shape_.stride);
    }
    const LeafId id = free_leaves_.back();
    free_leaves_.pop_back();
    leaves_[id].tree = tree;
    return id;
  }

  void destroy(LeafId id) {
    empty(id);
    free_leaves_.push_back(id);
  }

  void empty(LeafId id) {
    Leaf& leaf = leaves_[id];
    for (size_t i = 0; i < leaf.count; ++i) places_[slot(leaf, i)] = {};
    // In reverse, so that a refill takes them in their old order.
    for (size_t i = chunks_for(leaf.count); i-- > 0;) {
      free_chunks_.push_back(leaf.chunks[i]);
    }
    leaf.count = 0;
  }

  // Gives an empty leaf these keys, on a grid fitted to them. Needs 1 to `leaf_keys` of them.
  void fill(LeafId id, const Entry* entries, size_t count) {
    Leaf& leaf = leaves_[id];
    leaf.scale = GridFit(shape_, &origins_[id * shape_.stride])(entries, count);
    leaf.radius = leaf.error = 0;
    leaf.outliers = 0;
    leaf.writes_left = static_cast<uint16_t>(5 * count + 4);
    for (size_t i = 0; i < count; ++i) append(id, entries[i]);
    leaf.outliers_at_fit = leaf.outliers;
  }

  // Needs a leaf that is neither full nor stale.
  void append(LeafId id, const Entry& entry) {
    Leaf& leaf = leaves_[id];
    const uint16_t index = leaf.count++;
    if (within_chunk(index) == 0) leaf.chunks[chunk_of(index)] = take_chunk();
    if (index % kBlockKeys == 0) mark_vacant(leaf, index, kBlockKeys);
    slot(leaf, index) = entry.slot;
    places_.grow(size_t{entry.slot} + 1);
    places_[entry.slot] = {id, index, true};
    encode(leaf, index, entry.point, origin(id));
    --leaf.writes_left;
  }

  // Takes out a key that some leaf holds. The leaf's last key fills the gap.
  void erase(Slot erased) {
    const Place gap = std::exchange(places_[erased], Place{});
    Leaf& leaf = leaves_[gap.leaf];
    const size_t last = --leaf.count;
    if (gap.index != last) {
      for (size_t stage = 0; stage < shape_.stages; ++stage) {
        uint8_t *to = column(leaf, gap.index, stage), *from = column(leaf, last, stage);
        const size_t end = block_bytes(shape_.rows(stage));
        for (size_t at = 0; at < end; at += kRowBytes) std::memcpy(to + at, from + at, 2);
      }
      const Slot moved = slot(leaf, gap.index) = slot(leaf, last);
      places_[moved] = gap;
    }
    mark_vacant(leaf, last, 1);
    if (within_chunk(last) == 0) free_chunks_.push_back(leaf.chunks[chunk_of(last)]);
  }

 private:
  size_t chunk_of(size_t index) const { return index >> shape_.chunk_shift; }
  size_t within_chunk(size_t index) const { return index & (shape_.chunk_keys - 1); }
  size_t chunks_for(size_t keys) const { return chunk_of(keys + shape_.chunk_keys - 1); }

  // The full ones, and one more for each leaf of two trees.
  size_t most_chunks(size_t capacity) const {
    if (capacity <= shape_.leaf_keys) return chunks_for(capacity);
    return chunks_for(capacity) + 2 * (capacity / fewest_keys(shape_) + 2);
  }

  uint8_t* take_chunk() {
    if (free_chunks_.empty()) {
      chunks_.grow(chunks_.size() + chunk_bytes_);
      return chunks_.end() - chunk_bytes_;
    }
    uint8_t* chunk = free_chunks_.back();
    free_chunks_.pop_back();
    return chunk;
  }

  // A key's norm in one stage. Its pairs of codes follow, kRowBytes apart.
  uint8_t* column(const Leaf& leaf, size_t index, size_t stage) const {
    const size_t block = within_chunk(index) / kBlockKeys;
    return leaf.chunks[chunk_of(index)] + shape_.offset(stage) +
           block * block_bytes(shape_.rows(stage)) + index % kBlockKeys * 2;
  }

  // Scans ignore a block's vacant columns in the end. Looking far away, they are dropped sooner.
  void mark_vacant(const Leaf& leaf, size_t index, size_t count) {
    constexpr int16_t kFar = INT16_MAX;
    for (size_t stage = 0; stage < shape_.stages; ++stage) {
      uint8_t* norms = column(leaf, index, stage);
      for (size_t i = 0; i < count; ++i) std::memcpy(norms + 2 * i, &kFar, 2);
    }
  }

  void encode(Leaf& leaf, size_t index, const float* point, const float* origin) {
    double squared_error = 0;
    bool outlying = false;
    for (size_t stage = 0; stage < shape_.stages; ++stage) {
      const size_t axis = stage * kStageAxes, rows = shape_.rows(stage);
      const RoundedKey key = round_key(point + axis, origin + axis, leaf.scale);
      uint8_t* to = column(leaf, index, stage);
      std::memcpy(to, &key.norm, 2);
      for (size_t row = 0; row < rows; ++row) {
        std::memcpy(to + (1 + row) * kRowBytes, key.bytes + 2 * row, 2);
      }
      squared_error += key.squared_error;
      outlying |= key.outlying;
    }
    leaf.outliers += outlying;
    leaf.error = std::max(leaf.error, static_cast<float>(std::sqrt(squared_error)));
    leaf.radius = std::max(leaf.radius, std::sqrt(squared_distance(point, origin, shape_.width)));
  }

  Shape shape_;
  size_t chunk_bytes_;
  PagedArray<uint8_t> chunks_;
  PagedArray<Place> places_;  // By slot.
  std::vector<Leaf> leaves_;
  std::vector<float> origins_;  // (leaves, stride)
  std::vector<uint8_t*> free_chunks_;
  std::vector<LeafId> free_leaves_;
};

}  // namespace ecore::knn::kdtree

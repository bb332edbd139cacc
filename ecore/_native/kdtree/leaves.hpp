// The leaves of every tree in an index: their keys' slots and codes, and each slot's whereabouts.
//
// Each leaf has a grid of its own: an origin, and one scale for all axes. A key's code is
// (point - origin) * scale, rounded and clipped to +-127. layout.hpp says where codes lie.
// Invariants: a leaf's keys are its first `count`; it holds just the chunks that they need; and
// `radius` and `clipped` cover every key that it has held since its grid was fitted.
// Complexity: append and erase are O(dim); fill is O(keys dim). Freed chunks and leaves are reused.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "distance.hpp"
#include "kernels.hpp"
#include "paged_array.hpp"

namespace ecore::kdtree {

using Slot = uint32_t;
using LeafId = uint32_t;
using NodeId = uint32_t;

// A leaf with fewer keys is dissolved, unless its tree has no other or is being emptied.
inline constexpr size_t kFewestKeys = 48;

template <class T>
size_t bytes_of(const std::vector<T>& values) {
  return values.capacity() * sizeof(T);
}

// A key on its way into a leaf.
struct Entry {
  Slot slot;
  const float* point;
};

struct alignas(kCacheLine) Leaf {
  // Whether its grid and box are due to be fitted again.
  bool stale() const { return writes_left == 0 || clipped > count / 16 + clipped_by_fit; }

  int8_t* chunks[kLeafChunks];
  double radius;  // No point is farther from the origin.
  float scale;
  NodeId node;
  uint16_t count;
  uint16_t clipped, clipped_by_fit;  // Keys with a clipped code: all, and those the fit gave up on.
  uint16_t writes_left;
  uint8_t tree;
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
        chunk_bytes_(kChunkKeys * (shape.width + sizeof(Slot))),
        chunks_(most_chunks(capacity) * chunk_bytes_),
        places_(capacity) {}

  Leaf& operator[](LeafId id) { return leaves_[id]; }
  const Leaf& operator[](LeafId id) const { return leaves_[id]; }
  const float* origin(LeafId id) const { return &origins_[id * shape_.stride]; }
  Place place(size_t slot) const { return slot < places_.size() ? places_[slot] : Place{}; }

  Slot& slot(const Leaf& leaf, size_t index) const {
    int8_t* slots = leaf.chunks[index / kChunkKeys] + kChunkKeys * shape_.width;
    return reinterpret_cast<Slot*>(slots)[index % kChunkKeys];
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
    std::vector<int8_t*>().swap(free_chunks_);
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
    while (leaves_[id].count > 0) erase(slot(leaves_[id], leaves_[id].count - 1u));
  }

  // Gives an empty leaf these keys, 1 to 256 of them, on a grid fitted to them.
  void fill(LeafId id, const Entry* entries, size_t count) {
    Leaf& leaf = leaves_[id];
    leaf.scale = fit_grid(entries, count, &origins_[id * shape_.stride]);
    leaf.radius = 0;
    leaf.clipped = 0;
    leaf.writes_left = static_cast<uint16_t>(5 * count + 4);
    for (size_t i = 0; i < count; ++i) append(id, entries[i]);
    leaf.clipped_by_fit = leaf.clipped;
  }

  // Needs a leaf that is neither full nor stale.
  void append(LeafId id, const Entry& entry) {
    Leaf& leaf = leaves_[id];
    const uint16_t index = leaf.count++;
    if (index % kChunkKeys == 0) leaf.chunks[index / kChunkKeys] = take_chunk();
    slot(leaf, index) = entry.slot;
    places_.grow(size_t{entry.slot} + 1);
    places_[entry.slot] = {id, index, true};
    encode(id, index, entry.point);
  }

  // Gives a key that the leaf holds a new point. Needs a leaf that is not stale.
  void encode(LeafId id, size_t index, const float* point) {
    Leaf& leaf = leaves_[id];
    const auto quantise = kernels().quantise;
    QueryCodes codes;
    bool fits = true;
    for_each_stage(leaf, index, [&](int8_t* pairs, size_t axis, size_t rows) {
      if (axis % QueryCodes::kAxes == 0) {
        const size_t axes = std::min(QueryCodes::kAxes, shape_.stride - axis);
        quantise(point + axis, origin(id) + axis, leaf.scale, kQueryCodeLimit, axes, codes);
        fits &= codes.fits;
        if (!codes.fits) {
          quantise(point + axis, origin(id) + axis, leaf.scale, kKeyCodeLimit, axes, codes);
        }
      }
      const int8_t* code = codes.narrow + axis % QueryCodes::kAxes;
      for (size_t row = 0; row < rows; ++row)
        std::memcpy(pairs + row * kRowBytes, code + 2 * row, 2);
    });
    leaf.clipped += !fits;
    --leaf.writes_left;
    leaf.radius =
        std::max(leaf.radius, std::sqrt(squared_distance(point, origin(id), shape_.width)));
  }

  // Takes out a key that some leaf holds. The leaf's last key fills the gap.
  void erase(Slot erased) {
    const Place gap = std::exchange(places_[erased], Place{});
    Leaf& leaf = leaves_[gap.leaf];
    const size_t last = --leaf.count;
    if (gap.index != last) {
      for_each_stage(leaf, gap.index, [&](int8_t* pairs, size_t axis, size_t rows) {
        const int8_t* from = first_pair(leaf, last, axis, rows);
        for (size_t at = 0; at < rows * kRowBytes; at += kRowBytes) {
          std::memcpy(pairs + at, from + at, 2);
        }
      });
      const Slot moved = slot(leaf, gap.index) = slot(leaf, last);
      places_[moved] = gap;
    }
    if (last % kChunkKeys == 0) free_chunks_.push_back(leaf.chunks[last / kChunkKeys]);
  }

 private:
  // The full ones, and one more for each leaf of two trees.
  static size_t most_chunks(size_t capacity) {
    if (capacity <= kLeafKeys) return (capacity + kChunkKeys - 1) / kChunkKeys;
    return capacity / kChunkKeys + 2 * (capacity / kFewestKeys + 2);
  }

  int8_t* take_chunk() {
    if (free_chunks_.empty()) {
      chunks_.grow(chunks_.size() + chunk_bytes_);
      return chunks_.end() - chunk_bytes_;
    }
    int8_t* chunk = free_chunks_.back();
    free_chunks_.pop_back();
    return chunk;
  }

  static int8_t* first_pair(const Leaf& leaf, size_t index, size_t axis, size_t rows) {
    const size_t block = index % kChunkKeys / kBlockKeys;
    return leaf.chunks[index / kChunkKeys] + axis * kChunkKeys + block * rows * kRowBytes +
           index % kBlockKeys * 2;
  }

  template <class Visit>
  void for_each_stage(const Leaf& leaf, size_t index, Visit visit) {
    for (size_t axis = 0; axis < shape_.width; axis += kStageAxes) {
      visit(first_pair(leaf, index, axis, shape_.rows(axis)), axis, shape_.rows(axis));
    }
  }

  // Writes the origin and returns the scale. Any would be correct. A good one is fine, so that
  // codes say much, yet leaves room for differences to fit a byte. Outliers are left to clip.
  float fit_grid(const Entry* entries, size_t count, float* origin) const {
    std::vector<Entry> typical(entries, entries + count);
    double deviation = centre(typical, origin);
    double reach = drop_farthest(typical, origin);
    if (reach < farthest(entries, count, origin) / 2) {
      deviation = centre(typical, origin);
      reach = farthest(typical.data(), typical.size(), origin);
      if (reach == 0) reach = farthest(entries, count, origin);
    }
    const double step = std::max({reach / 96, deviation / 34, 0x1p-100});
    return static_cast<float>(1 / step);
  }

  // Writes the mean, and returns the largest standard deviation along any axis.
  double centre(const std::vector<Entry>& entries, float* mean) const {
    const float* first = entries[0].point;
    const auto count = static_cast<double>(entries.size());
    std::vector<double> sums(shape_.width), squares(shape_.width);
    for (const Entry& entry : entries) {
      for (size_t axis = 0; axis < shape_.width; ++axis) {
        const double offset = entry.point[axis] - first[axis];
        sums[axis] += offset;
        squares[axis] += offset * offset;
      }
    }
    double variance = 0;
    for (size_t axis = 0; axis < shape_.width; ++axis) {
      const double offset = sums[axis] / count;
      mean[axis] = static_cast<float>(first[axis] + offset);
      variance = std::max(variance, squares[axis] / count - offset * offset);
    }
    return std::sqrt(variance);
  }

  // The largest offset from the origin along any axis.
  float farthest(const Entry* entries, size_t count, const float* origin) const {
    using namespace portable;
    Float4 most{};
    for (size_t i = 0; i < count; ++i) {
      for (size_t axis = 0; axis < shape_.width; axis += 4) {
        const Float4 offset = load4(entries[i].point + axis) - load4(origin + axis);
        most = max4(most, max4(offset, -offset));
      }
    }
    return std::max({most[0], most[1], most[2], most[3]});
  }

  // Drops a sixteenth of the entries, and returns farthest() of those that stay.
  float drop_farthest(std::vector<Entry>& entries, const float* origin) const {
    float offsets[kLeafKeys], ranked[kLeafKeys];
    const size_t count = entries.size(), last = count - count / 16 - 1;
    for (size_t i = 0; i < count; ++i) ranked[i] = offsets[i] = farthest(&entries[i], 1, origin);
    std::nth_element(ranked, ranked + last, ranked + count);
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      if (offsets[i] <= ranked[last]) entries[kept++] = entries[i];
    }
    entries.resize(kept);
    return ranked[last];
  }

  Shape shape_;
  size_t chunk_bytes_;
  PagedArray<int8_t> chunks_;
  PagedArray<Place> places_;  // By slot.
  std::vector<Leaf> leaves_;
  std::vector<float> origins_;  // (leaves, stride)
  std::vector<int8_t*> free_chunks_;
  std::vector<LeafId> free_leaves_;
};

}  // namespace ecore::kdtree

// The leaves of every tree in an index: their keys' slots and codes, and each slot's whereabouts.
//
// Each leaf has a grid of its own: see grid.hpp, and layout.hpp for where its codes lie.
// Invariants: a leaf's keys are its first `count`, and it holds just the chunks and sheets that
// they need. Complexity: append and erase are O(dim); fill is O(keys dim). Freed leaves are reused.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/paged_array.hpp"
#include "knn/kdtree/grid.hpp"
#include "knn/kdtree/pieces.hpp"
#include "knn/kdtree/signs.hpp"

namespace ecore::knn::kdtree {

using LeafId = uint32_t;
using NodeId = uint32_t;

// The size at which an index first replaces its tree. Below it, scanning the keys costs less than
// rotating the query.
inline constexpr size_t kFirstReview = 2048;

// A leaf with fewer keys is dissolved, unless its tree has no other or is being emptied.
inline size_t fewest_keys(const Shape& shape) { return shape.leaf_keys * 3 / 16; }

struct alignas(kCacheLine) Leaf {
  // Whether its grid and box are due to be fitted again.
  bool stale() const { return writes_left == 0 || outliers > count / 16 + 3 * outliers_at_fit; }

  float widest_step;
  NodeId node;
  uint16_t count;
  uint16_t outliers, outliers_at_fit;  // Among all the keys that it has held on this grid.
  uint16_t writes_left;
  uint8_t tree;
  uint8_t* chunks[kMaxLeafChunks];
  uint8_t* sheets[kMaxLeafKeys / kSheetKeys];
  uint8_t* sign_sheets[kMaxLeafKeys / kSheetKeys];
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
        chunks_(shape.chunk_keys * shape.code_bytes, most_pieces(capacity, shape.chunk_keys)),
        sheets_(kSheetKeys * (sizeof(Slot) + shape.fine_bytes), most_pieces(capacity, kSheetKeys)),
        sign_sheets_(kSheetKeys * shape.sign_bytes, most_pieces(capacity, kSheetKeys)),
        places_(capacity),
        mixer_(shape) {}

  const Shape& shape() const { return shape_; }
  Leaf& operator[](LeafId id) { return leaves_[id]; }
  const Leaf& operator[](LeafId id) const { return leaves_[id]; }
  const StageGrid* grid(LeafId id) const { return &grids_[id * shape_.stages]; }
  Place place(size_t slot) const { return slot < places_.size() ? places_[slot] : Place{}; }

  Slot& slot(const Leaf& leaf, size_t index) const {
    return reinterpret_cast<Slot*>(leaf.sheets[index / kSheetKeys])[index % kSheetKeys];
  }

  Blocks blocks(const Leaf& leaf, size_t stage, BlockSet set) const {
    const auto shift = shape_.chunk_shift - static_cast<unsigned>(lowest_bit(kBlockKeys));
    return {set, leaf.chunks, shape_.offset(stage), shift,
            static_cast<unsigned>(shape_.rows(stage))};
  }

  // A key's first byte in one stage. The others follow, kRowBytes apart.
  uint8_t* column(const Leaf& leaf, size_t index, size_t stage) const {
    const size_t block = within_chunk(index) / kBlockKeys;
    return leaf.chunks[chunk_of(index)] + shape_.offset(stage) +
           block * shape_.rows(stage) * kRowBytes + index % kBlockKeys;
  }

  // These three are for a shape that has sign codes.
  const Mixer& mixer() const { return mixer_; }
  const float* mixed_centre(LeafId id) const { return &mixed_centres_[id * shape_.stride]; }
  SignSheet signs(const Leaf& leaf, size_t index) const {
    return {leaf.sign_sheets[index / kSheetKeys]};
  }

  // The fine codes of the axes from `first` on, up to this many.
  Span span(const Leaf& leaf, size_t first, size_t axes) const {
    return {leaf.sheets, kSheetKeys * sizeof(Slot) + first, shape_.fine_bytes,
            std::min({axes, kMaxSpanAxes, shape_.stride - first})};
  }

  size_t nbytes() const {
    return chunks_.nbytes() + sheets_.nbytes() + places_.nbytes() + bytes_of(leaves_) +
           bytes_of(grids_) + bytes_of(free_leaves_) + sign_sheets_.nbytes() +
           bytes_of(mixed_centres_);
  }

  // Says that this many keys are coming.
  void expect(size_t keys) {
    chunks_.expect(keys / shape_.chunk_keys);
    sheets_.expect(keys / kSheetKeys);
    sign_sheets_.expect(keys / kSheetKeys);
  }

  // Makes room for some more keys, in one pool a call, so that it takes at most one huge page.
  void grow_ahead() {
    if (!chunks_.grow_ahead() && !sheets_.grow_ahead()) sign_sheets_.grow_ahead();
  }

  // A leaf with no keys and no grid: fill() comes next.
  LeafId create(uint8_t tree) {
    if (free_leaves_.empty()) {
      free_leaves_.push_back(static_cast<LeafId>(leaves_.size()));
      leaves_.emplace_back();
      grids_.resize(leaves_.size() * shape_.stages);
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
    chunks_.give_back(leaf.chunks, pieces_for(leaf.count, shape_.chunk_keys));
    sheets_.give_back(leaf.sheets, pieces_for(leaf.count, kSheetKeys));
    if (shape_.sign_rows)
      sign_sheets_.give_back(leaf.sign_sheets, pieces_for(leaf.count, kSheetKeys));
    leaf.count = 0;
  }

  // Gives an empty leaf these keys, on a grid fitted to them. Needs 1 to `leaf_keys` of them.
  void fill(LeafId id, const Entry* entries, size_t count) {
    Leaf& leaf = leaves_[id];
    leaf.widest_step = GridFit(shape_, &grids_[id * shape_.stages])(entries, count);
    if (shape_.sign_rows) mix_centre(id);
    leaf.outliers = 0;
    leaf.writes_left = static_cast<uint16_t>(5 * count + 4);
    for (size_t i = 0; i < count; ++i) {
      const Slot later = entries[std::min(i + kPlacesAhead, count - 1)].slot;
      if (later < places_.size()) prefetch(&places_[later]);
      append(id, entries[i]);
    }
    leaf.outliers_at_fit = leaf.outliers;
  }

  // Needs a leaf that is neither full nor stale.
  void append(LeafId id, const Entry& entry) {
    Leaf& leaf = leaves_[id];
    const uint16_t index = leaf.count++;
    if (within_chunk(index) == 0) leaf.chunks[chunk_of(index)] = chunks_.take();
    if (index % kSheetKeys == 0) leaf.sheets[index / kSheetKeys] = sheets_.take();
    slot(leaf, index) = entry.slot;
    places_.grow(size_t{entry.slot} + 1);
    places_[entry.slot] = {id, index, true};
    encode(leaf, index, entry.point, grid(id));
    --leaf.writes_left;
    if (shape_.sign_rows == 0) return;
    mixed_.assign(entry.point, entry.point + shape_.stride);
    mixer_.mix(mixed_.data());
    encode_signs(mixed_.data(), mixed_centre(id), shape_.stride, signs_to_write(leaf, index),
                 index % kSheetKeys);
  }

  // Takes out a key that some leaf holds. The leaf's last key fills the gap.
  void erase(Slot erased) {
    const Place gap = std::exchange(places_[erased], Place{});
    Leaf& leaf = leaves_[gap.leaf];
    const size_t last = --leaf.count;
    if (gap.index != last) {
      for (size_t stage = 0; stage < shape_.stages; ++stage) {
        uint8_t *to = column(leaf, gap.index, stage), *from = column(leaf, last, stage);
        const size_t end = shape_.rows(stage) * kRowBytes;
        for (size_t at = 0; at < end; at += kRowBytes) to[at] = from[at];
      }
      std::memcpy(fine_codes(leaf, gap.index), fine_codes(leaf, last), shape_.fine_bytes);
      if (shape_.sign_rows) move_signs(leaf, last, gap.index);
      const Slot moved = slot(leaf, gap.index) = slot(leaf, last);
      places_[moved] = gap;
    }
    if (within_chunk(last) == 0) chunks_.give_back(&leaf.chunks[chunk_of(last)], 1);
    if (last % kSheetKeys != 0) return;
    sheets_.give_back(&leaf.sheets[last / kSheetKeys], 1);
    if (shape_.sign_rows) sign_sheets_.give_back(&leaf.sign_sheets[last / kSheetKeys], 1);
  }

 private:
  static constexpr size_t kPlacesAhead = 8;

  size_t chunk_of(size_t index) const { return index >> shape_.chunk_shift; }
  size_t within_chunk(size_t index) const { return index & (shape_.chunk_keys - 1); }
  static size_t pieces_for(size_t keys, size_t piece_keys) {
    return (keys + piece_keys - 1) / piece_keys;
  }

  // The full ones, and one more for each leaf of two trees. A table that fits one leaf needs no
  // more than the full ones, unless it is large enough for the index to start a second tree.
  size_t most_pieces(size_t capacity, size_t piece_keys) const {
    const size_t full = pieces_for(capacity, piece_keys);
    if (capacity <= shape_.leaf_keys && capacity < kFirstReview) return full;
    return full + 2 * (capacity / fewest_keys(shape_) + 2);
  }

  uint8_t* fine_codes(const Leaf& leaf, size_t index) const {
    return leaf.sheets[index / kSheetKeys] + kSheetKeys * sizeof(Slot) +
           index % kSheetKeys * shape_.fine_bytes;
  }

  SignSheet signs_to_write(Leaf& leaf, size_t index) {
    if (index % kSheetKeys == 0) leaf.sign_sheets[index / kSheetKeys] = sign_sheets_.take();
    return signs(leaf, index);
  }

  void move_signs(const Leaf& leaf, size_t from, size_t to) {
    const SignSheet source = signs(leaf, from), target = signs(leaf, to);
    from %= kSheetKeys;
    to %= kSheetKeys;
    target.bases()[to] = source.bases()[from];
    target.slopes()[to] = source.slopes()[from];
    for (size_t at = 0; at < shape_.sign_rows * kSheetKeys; at += kSheetKeys)
      target.column(to)[at] = source.column(from)[at];
  }

  void mix_centre(LeafId id) {
    mixed_centres_.resize(leaves_.size() * shape_.stride);
    float* centre = &mixed_centres_[id * shape_.stride];
    for (size_t stage = 0; stage < shape_.stages; ++stage)
      std::copy_n(grid(id)[stage].origin, kStageAxes, centre + stage * kStageAxes);
    mixer_.mix(centre);
  }

  void encode(Leaf& leaf, size_t index, const float* point, const StageGrid* grid) {
    with_vectors([&](auto level) ECORE_VECTORISED {
      const Shape shape = shape_;  // For all that the compiler knows, a code may overwrite shape_.
      bool outlying = false;
      uint8_t* fine = fine_codes(leaf, index);
      for (size_t stage = 0; stage < shape.stages; ++stage) {
        const KeyCodes key = codes_of<decltype(level)>(point + stage * kStageAxes, grid[stage]);
        uint8_t* to = column(leaf, index, stage);
        for (size_t row = 0, rows = shape.rows(stage); row < rows; ++row)
          to[row * kRowBytes] = key.coarse[row];
        if (shape.fine_bytes) std::memcpy(fine + stage * kStageAxes, key.fine, kStageAxes);
        outlying |= key.outlying;
      }
      leaf.outliers += outlying;
    });
  }

  Shape shape_;
  Pieces chunks_, sheets_, sign_sheets_;
  PagedArray<Place> places_;  // By slot.
  std::vector<Leaf> leaves_;
  std::vector<StageGrid> grids_;  // (leaves, stages)
  std::vector<LeafId> free_leaves_;
  Mixer mixer_;
  std::vector<float> mixed_centres_;  // (leaves, stride)
  std::vector<float> mixed_;
};

}  // namespace ecore::knn::kdtree

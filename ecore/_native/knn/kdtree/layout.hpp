// How a leaf's 8-bit codes lie in memory, and what the kernels that read them must do.
//
// A leaf holds its keys in chunks of 64 to 256. A chunk is cut by axes into stages of 16, leading
// axes first, so that a scan which gives up early never touches the rest:
//
//   chunk = stage 0 | stage 1 | ... | slots (uint32)
//   stage = block 0 | block 1 | ...                        a block is 16 keys
//   block = 16 norms (int16) | row 0 | ... | row 7         a row is 2 axes of each key: 32 bytes
//
// A code c is within +-127 and stored as c + 128. A norm is a quarter of the sum of a key's squared
// codes in that stage, rounded down, and at most 32767. The width is padded with zeros to a
// multiple of 4, so the last stage has 2, 4, 6 or 8 rows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/paged_array.hpp"
#include "base/runtime.hpp"

namespace ecore::knn::kdtree {

inline constexpr size_t kBlockKeys = 16;
inline constexpr size_t kMinChunkKeys = 64;
inline constexpr size_t kMaxLeafKeys = 1024;
inline constexpr size_t kRowBytes = 2 * kBlockKeys;
inline constexpr size_t kStageAxes = 16;
inline constexpr size_t kBoxAxes = 16;
inline constexpr size_t kRoundedStages = 4;  // A query is rounded this many stages at a time.
inline constexpr int kCodeBias = 128;

constexpr size_t block_bytes(size_t rows) { return (1 + rows) * kRowBytes; }

struct Shape {
  Shape(size_t capacity, size_t dim)
      : dim(dim),
        width(round_up(dim, 4)),
        stride(round_up(dim, kStageAxes)),
        stages(stride / kStageAxes),
        box_axes(std::min(width, kBoxAxes)),
        code_bytes(width + stages * sizeof(int16_t)),
        // Boxes prune narrow keys best in small leaves, and a wide leaf must fit the cache.
        leaf_keys(dim <= 4 || dim > 512   ? 256
                  : dim <= 8 || dim > 128 ? 512
                                          : kMaxLeafKeys),
        // Main memory streams long runs half as fast again, but they would bloat a small table.
        chunk_keys(capacity * code_bytes > (8 << 20) ? leaf_keys / 4 : kMinChunkKeys),
        chunk_shift(static_cast<unsigned>(lowest_bit(chunk_keys))) {}

  size_t rows(size_t stage) const { return std::min(width - stage * kStageAxes, kStageAxes) / 2; }

  // Where a stage starts in a chunk.
  size_t offset(size_t stage) const {
    return stage * (chunk_keys / kBlockKeys) * block_bytes(kStageAxes / 2);
  }

  size_t dim;            // Coordinates in a key.
  size_t width;          // Codes in a key.
  size_t stride;         // Floats in a point: a key on the tree's axes, padded with zeros.
  size_t stages;         // Stages in a chunk.
  size_t box_axes;       // The leading axes that nodes split and bound.
  size_t code_bytes;     // A key's codes and norms.
  size_t leaf_keys;      // The most that a leaf holds.
  size_t chunk_keys;     // The keys in a chunk.
  unsigned chunk_shift;  // Its base-2 logarithm.
};

// One stage of a query on a leaf's grid, where it lies near codes * step / 8.
//
// The codes are so short, under 90 in length, that nothing overflows 16 bits: neither two of them
// times two stored bytes, nor their dot product with the codes of any key in the leaf.
struct QueryCodes {
  int8_t code(size_t axis) const { return static_cast<int8_t>(pair(axis / 2) >> (axis % 2 * 8)); }
  int16_t pair(size_t row) const { return static_cast<int16_t>(pairs[row * kRoundedStages]); }

  const int32_t* pairs;  // A row's two codes in the low bytes of every kRoundedStages-th element.
  int16_t step;
  int16_t bias;  // -128 times the codes' sum, modulo 2^16: it undoes the stored bytes' bias.
};

// Sets of a leaf's blocks, and of a block's keys: one bit each.
using BlockSet = uint64_t;
using KeySet = uint16_t;

// The number of members. Outside the kernels, count_bits() would be a library call.
inline size_t count_of(uint64_t set) {
  set -= set >> 1 & 0x5555555555555555;
  set = (set & 0x3333333333333333) + (set >> 2 & 0x3333333333333333);
  return ((set + (set >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56;
}

// One stage of one leaf.
struct Stage {
  ECORE_INLINE const uint8_t* block(size_t index) const {
    return chunks[index >> shift] + offset + (index & ((1u << shift) - 1)) * block_bytes(rows);
  }

  // Kernels call this once a block, which keeps the memory busy a few blocks ahead of them.
  ECORE_INLINE void prefetch_next() {
    if (cold == 0) return;
    const uint8_t* bytes = block(lowest_bit(cold));
    for (size_t at = 0; at < block_bytes(rows); at += kCacheLine) prefetch(bytes + at);
    cold &= cold - 1;
  }

  const uint8_t* const* chunks;
  unsigned shift;  // A chunk has 2^shift blocks.
  size_t offset;
  size_t rows;
  BlockSet cold;          // The blocks yet to be prefetched.
  const int32_t* before;  // Each key's sum over the earlier stages.
  int32_t* sums;          // Each key's sum with this stage. May be `before`.
};

// A product takes this many queries and keys at a time: see product.hpp.
inline constexpr size_t kPanelQueries = 16;
inline constexpr size_t kProductKeys = 4;

// Two axes of each query in a panel.
struct alignas(kCacheLine) PanelRow {
  int16_t codes[kPanelQueries][2];
};

// The order of sums within a block is each level's own affair.
struct Kernels {
  // Adds 16 * norm - step * (the key's codes . the query's) to each key's sum, modulo 2^32, in the
  // given blocks. Returns those where some sum is at most `limit`.
  BlockSet (*add_stage)(const Stage& stage, const QueryCodes& query, BlockSet blocks,
                        int32_t limit);

  // Marks, in the given blocks, the keys whose sum is at most `limit`, and counts them.
  size_t (*select)(const int32_t* sums, BlockSet blocks, int32_t limit, KeySet* keys);

  // A float32 squared distance, summed in at least 4 lanes. `size` is a multiple of 32.
  float (*rough_distance)(const float* a, const float* b, size_t size);

  // out += weights * matrix, for a row-major matrix whose `columns` are a multiple of 16.
  void (*combine)(const double* weights, const double* matrix, size_t rows, size_t columns,
                  double* out);

  // Rounds (key - centre) * scale, which must fit 16 bits, to the nearest integers.
  void (*round_finely)(const float* key, const float* centre, float scale, size_t size,
                       int16_t* codes);

  // Writes the (count, kPanelQueries) dot products of (count, 2 pairs) keys with a panel. `count`
  // is a multiple of kProductKeys, and every vector is under 2^15 long.
  void (*multiply)(const int16_t* keys, size_t count, const PanelRow* panel, size_t pairs,
                   int32_t* dots);
};

}  // namespace ecore::knn::kdtree

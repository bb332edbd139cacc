// How a leaf's 8-bit codes lie in memory, and what the kernels that read them must do.
//
// A leaf holds up to 256 keys in up to 4 chunks of 64. A chunk is cut by axes into stages of 16,
// leading axes first, so that a scan which gives up early never touches the rest:
//
//   chunk = stage 0 | stage 1 | ... | 64 slots (uint32)
//   stage = block 0 | block 1 | block 2 | block 3        a block is 16 keys
//   block = row 0 | row 1 | ... | row 7                  a row is 2 axes of each key: 32 bytes
//
// The width is padded with zeros to a multiple of 4, so the last stage has 2, 4, 6 or 8 rows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "paged_array.hpp"

namespace ecore::kdtree {

inline constexpr size_t kBlockKeys = 16;
inline constexpr size_t kChunkKeys = 64;
inline constexpr size_t kLeafKeys = 256;
inline constexpr size_t kChunkBlocks = kChunkKeys / kBlockKeys;
inline constexpr size_t kLeafBlocks = kLeafKeys / kBlockKeys;
inline constexpr size_t kLeafChunks = kLeafKeys / kChunkKeys;
inline constexpr size_t kRowBytes = 2 * kBlockKeys;
inline constexpr size_t kStageAxes = 16;
inline constexpr size_t kBoxAxes = 16;

inline constexpr float kKeyCodeLimit = 127;
inline constexpr float kQueryCodeLimit = 4096;

struct Shape {
  explicit Shape(size_t dim)
      : dim(dim),
        width(round_up(dim, 4)),
        stride(round_up(dim, kStageAxes)),
        box_axes(std::min(width, kBoxAxes)) {}

  // The rows in a block of the stage that starts at this axis.
  size_t rows(size_t first_axis) const { return std::min(width - first_axis, kStageAxes) / 2; }

  size_t dim;       // Coordinates in a key.
  size_t width;     // Codes in a key.
  size_t stride;    // Floats in a point: a key on the tree's axes, padded with zeros.
  size_t box_axes;  // The leading axes that nodes split and bound.
};

// A query on one leaf's grid, a few stages at a time.
struct QueryCodes {
  static constexpr size_t kAxes = 4 * kStageAxes;

  alignas(32) int16_t wide[kAxes];
  alignas(32) int8_t narrow[kAxes];  // The same numbers, if `fits`.
  bool fits;
};

// One stage of one leaf.
struct Stage {
  const int8_t* block(size_t index) const {
    return chunks[index / kChunkBlocks] + first_axis * kChunkKeys +
           index % kChunkBlocks * rows * kRowBytes;
  }
  const int16_t* wide() const { return query->wide + first_axis % QueryCodes::kAxes; }
  const int8_t* narrow() const { return query->narrow + first_axis % QueryCodes::kAxes; }

  const int8_t* const* chunks;
  const QueryCodes* query;
  size_t first_axis;
  size_t rows;
  const int32_t* before;  // Each key's sum over the earlier stages.
  int32_t* sums;          // Each key's sum with this stage. May be `before`.
};

// A set of a leaf's blocks, or of a block's keys: one bit each.
using BlockSet = uint32_t;
using KeySet = uint16_t;

inline size_t lowest(uint32_t set) { return static_cast<size_t>(__builtin_ctz(set)); }

struct Kernels {
  // Rounds (point - origin) * scale to the nearest integer within +-limit, for `axes` axes: a
  // multiple of 16, and at most QueryCodes::kAxes.
  void (*quantise)(const float* point, const float* origin, float scale, float limit, size_t axes,
                   QueryCodes& codes);

  // Adds each key's squared code differences to its sum, in the given blocks, and returns those
  // where some sum is still at most `limit`. A sum may come out too low, by saturating or by
  // wrapping around, which only costs time. It must never come out too high.
  BlockSet (*add_stage)(const Stage& stage, BlockSet blocks, int32_t limit);

  // Marks, in the given blocks, the keys whose sum is at most `limit`, and counts them.
  size_t (*select)(const int32_t* sums, BlockSet blocks, int32_t limit, KeySet* keys);

  // out += weights * matrix, for a row-major matrix whose `columns` are a multiple of 16.
  void (*combine)(const double* weights, const double* matrix, size_t rows, size_t columns,
                  double* out);
};

}  // namespace ecore::kdtree

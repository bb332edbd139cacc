// How a leaf's codes lie in memory, and what the kernels that read them must do.
//
// A leaf holds its keys' coarse codes, of 4 bits, in chunks of 64 to 512 keys. A chunk is cut by
// axes into stages of 16, leading axes first, so that a scan which gives up never touches the rest:
//
//   chunk = stage 0 | stage 1 | ...
//   stage = block 0 | block 1 | ...       a block is 32 keys
//   block = row 0 | ... | row 7           a row is 2 axes: one byte for each key
//
// The even axis is in a byte's low half. The width is padded with zeros to a multiple of 4, so the
// last stage has 2, 4, 6 or 8 rows.
//
// What only a few keys need lies key by key, in sheets of 64 keys:
//
//   sheet = slots (uint32) | fine codes, of 8 bits
//
// Up to a width of 32 there are no fine codes, as the key itself takes only two cache lines.
//
// An index that may miss neighbours also keeps sign codes of wide keys, in sheets of their own:
//
//   sign sheet = bases (float) | slopes (float) | row 0 | row 1 | ...     a row is 8 axes
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>

#include "base/paged_array.hpp"
#include "base/runtime.hpp"
#include "knn/kdtree/panel.hpp"

namespace ecore::knn::kdtree {

inline constexpr size_t kBlockKeys = 32;
inline constexpr size_t kMinChunkKeys = 64;
inline constexpr size_t kSheetKeys = 64;
inline constexpr size_t kMaxLeafKeys = 2048;
inline constexpr size_t kMaxLeafBlocks = kMaxLeafKeys / kBlockKeys;
inline constexpr size_t kMaxLeafChunks = 16;
inline constexpr size_t kRowAxes = 2;
inline constexpr size_t kRowBytes = kBlockKeys;
inline constexpr size_t kStageAxes = 16;
inline constexpr size_t kStageRows = kStageAxes / kRowAxes;
inline constexpr size_t kBoxAxes = 16;

struct Shape {
  Shape(size_t capacity, size_t dim, bool approximate = false)
      : dim(dim),
        width(round_up(dim, 4)),
        stride(round_up(dim, kStageAxes)),
        stages(stride / kStageAxes),
        box_axes(std::min(width, kBoxAxes)),
        code_bytes(width / 2),
        fine_bytes(stages > 2 ? stride : 0),
        // Narrower keys have too few signs to tell them apart, and wider ones' sums overflow.
        sign_rows(approximate && dim >= 128 && dim <= 8192 ? stride / 8 : 0),
        sign_bytes(sign_rows ? sign_rows + 2 * sizeof(float) : 0),
        // Boxes prune narrow keys best in small leaves, and a wide leaf must fit the cache.
        leaf_keys(dim <= 4                 ? 256
                  : dim <= 8 || dim > 512  ? 512
                  : dim <= 12 || dim > 128 ? 1024
                                           : kMaxLeafKeys),
        // Main memory streams long runs faster, but they would bloat a small table.
        chunk_keys(capacity > 8 * leaf_keys ? leaf_keys / 4
                                            : std::max(leaf_keys / kMaxLeafChunks, kMinChunkKeys)),
        chunk_shift(static_cast<unsigned>(lowest_bit(chunk_keys))) {}

  size_t rows(size_t stage) const {
    return std::min(width - stage * kStageAxes, kStageAxes) / kRowAxes;
  }

  // Where a stage starts in a chunk.
  size_t offset(size_t stage) const { return stage * chunk_keys * kStageAxes / 2; }

  size_t dim;            // Coordinates in a key.
  size_t width;          // Coarse codes in a key.
  size_t stride;         // Floats in a point: a key on the tree's axes, padded with zeros.
  size_t stages;         // Stages in a chunk.
  size_t box_axes;       // The leading axes that nodes split and bound.
  size_t code_bytes;     // A key's coarse codes.
  size_t fine_bytes;     // A key's fine codes.
  size_t sign_rows;      // Rows in a sign sheet, or 0 for none.
  size_t sign_bytes;     // A key's share of one.
  size_t leaf_keys;      // The most that a leaf holds.
  size_t chunk_keys;     // The keys in a chunk.
  unsigned chunk_shift;  // Its base-2 logarithm.
};

// One stage of a leaf's grid. Along an axis, coarse code c stands for the cell from c - 8 to c - 7
// steps from the origin, and fine code f for the one from (f - 128) / 8 to (f - 127) / 8 steps. The
// first and the last cells have no outer edge, so every point lies in some cell.
struct alignas(kCacheLine) StageGrid {
  float origin[kStageAxes];
  float step[kStageAxes];
};

inline constexpr size_t kCells = 16;
inline constexpr float kFineCellsInStep = 8;
inline constexpr float kMiddleFineCode = 127.5f;

// Searches widen each cell by this many steps on both sides. Float32 misplaces a key or an edge by
// a few times 2^-24 of at most 16 steps.
inline constexpr float kCellMargin = 0x1p-12f;
inline constexpr float kFineCellRadius = 0.5f + kCellMargin * kFineCellsInStep;

// A coarse cell's edges in steps from the origin, with their margins.
constexpr float low_edge(size_t cell) {
  return cell == 0 ? -std::numeric_limits<float>::infinity()
                   : static_cast<float>(cell) - 8 - kCellMargin;
}
constexpr float high_edge(size_t cell) { return -low_edge(kCells - 1 - cell); }

// One stage of a query on a leaf's grid. Lengths are scaled so that 256 is the square root of a
// table's unit. An offset is at most 2^30 in size, and a step is above 0 and at most 2^26.
struct alignas(kCacheLine) StageQuery {
  float offset[kStageAxes];  // From the origin.
  float step[kStageAxes];
};

// For each axis and coarse code, the squared gap between a query and that cell: in whole units,
// rounded down, and at most 255. The x86 kernels store each table twice, to fill a vector.
struct alignas(kCacheLine) GapTables {
  uint8_t gaps[kStageAxes][2 * kCells];
};

// A stage's tables count in units that are up to 2 to this power times finer than the sums'.
inline constexpr unsigned kMaxFineness = 5;

// Sets of a leaf's blocks, and of a block's keys: one bit each.
using BlockSet = uint64_t;
using KeySet = uint32_t;

// The number of members. Outside the kernels, count_bits() would be a library call.
inline size_t count_of(uint64_t set) {
  set -= set >> 1 & 0x5555555555555555;
  set = (set & 0x3333333333333333) + (set >> 2 & 0x3333333333333333);
  return ((set + (set >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56;
}

// Some blocks of one stage of one leaf.
struct Blocks {
  ECORE_INLINE const uint8_t* codes(size_t block) const {
    return chunks[block >> shift] + offset + (block & ((1u << shift) - 1)) * rows * kRowBytes;
  }

  // Asks the memory for the first block, and takes it out of the set.
  ECORE_INLINE void fetch_first() {
    const uint8_t* bytes = codes(lowest_bit(set));
    // A short block's lines run on into the next block, which is likely to be wanted too.
    for (size_t at = 0; at < kStageRows * kRowBytes; at += kCacheLine) prefetch_far(bytes + at);
    set &= set - 1;
  }

  BlockSet set;
  const uint8_t* const* chunks;
  size_t offset;
  unsigned shift;  // A chunk has 2^shift blocks.
  unsigned rows;
};

// The blocks to prefetch while a stage is read: those of its own that have not been asked for, and
// then those of the next stage to be read. Kernels take one for each block that they read.
struct ReadAhead {
  ECORE_INLINE void fetch_one() {
    if (blocks.set == 0) {
      if (!next) return;
      blocks = *std::exchange(next, nullptr);
    }
    blocks.fetch_first();
  }

  Blocks blocks;
  const Blocks* next;  // Null, or not empty.
};

// One stage of one leaf.
struct Stage {
  Blocks blocks;
  unsigned fineness;      // Of the tables.
  const uint8_t* before;  // Each key's sum over the earlier stages.
  uint8_t* sums;          // Each key's sum with this stage. May be `before`.
  KeySet* near;           // For each block, the keys whose sum is within the limit.
};

// What is still within a limit.
struct Survivors {
  BlockSet blocks;
  size_t keys;
};

// A key that the coarse codes could not rule out.
struct Candidate {
  float sum;     // The squared distance to the centre of its fine cell, over the axes so far.
  uint32_t key;  // Its index in the leaf, and in the end its slot.
};

// Fine codes are compared a span of axes at a time: whole cache lines, up to this many axes.
inline constexpr size_t kMaxSpanAxes = 512;

// The weight of a span's widest axis. An offset is then under 5700 units, and a 32-bit lane holds
// the squares of an eighth of a span's offsets.
inline constexpr float kLargestWeight = 5700;

// A span of a query on a leaf's fine grid. Code f lies (f * weight >> 8) - place units from it.
struct alignas(kCacheLine) SpanQuery {
  uint16_t weight[kMaxSpanAxes];
  int16_t place[kMaxSpanAxes];
  float squared_unit;
};

// A span of a leaf's fine codes.
struct Span {
  ECORE_INLINE const uint8_t* codes(size_t key) const {
    return sheets[key / kSheetKeys] + offset + key % kSheetKeys * pitch;
  }

  ECORE_INLINE void fetch(size_t key) const {
    const uint8_t* bytes = codes(key);
    for (size_t at = 0; at < axes; at += kCacheLine) prefetch_far(bytes + at);
  }

  const uint8_t* const* sheets;
  size_t offset, pitch;
  size_t axes;  // A multiple of 16.
};

// Candidates are fetched this many ahead. A kernel leaves the first ones to its caller.
inline constexpr size_t kCandidatesAhead = 16;

// The sign codes of kSheetKeys keys: see signs.hpp.
struct SignSheet {
  float* bases() const { return reinterpret_cast<float*>(bytes); }
  float* slopes() const { return bases() + kSheetKeys; }
  uint8_t* row(size_t index) const { return bytes + (2 * sizeof(float) + index) * kSheetKeys; }

  // A key's byte in the first row. The first half of the keys take the even bytes.
  uint8_t* column(size_t key) const { return row(0) + key % 32 * 2 + key / 32; }

  uint8_t* bytes;
};

// The entries of four rows add up within a byte.
inline constexpr int kMaxSignEntry = 31;
inline constexpr size_t kSignRowsInByte = 4;

// A query against one leaf's sign codes. Each half of a key's byte picks an entry from a table of
// 16, the low half first. Their sum gives the estimate, squared + base - slope (unit sum + shift).
struct SignLookup {
  const uint8_t* tables;
  size_t rows;
  float squared, unit, shift;
};

// So many keys share one reading of a rotation, which for wide keys is too large for the cache.
inline constexpr size_t kCombinedAtOnce = 3;

struct Kernels {
  // Writes the estimates of the keys in `count` sign sheets, and marks in each sheet's `near` those
  // that are not above `limit`.
  void (*estimate)(uint8_t* const* sheets, size_t count, const SignLookup& lookup, float limit,
                   float* estimates, uint64_t* near);

  // Fills the tables of a stage's rows.
  void (*tabulate)(const StageQuery& query, size_t rows, GapTables& tables);

  // Looks up each key's gaps, and totals those of the even and of the odd axes, up to 255 each.
  // Adds (even + odd) >> fineness to the key's sum, up to 255.
  Survivors (*add_stage)(const Stage& stage, const GapTables& tables, uint8_t limit,
                         ReadAhead& ahead);

  // Marks, in the given blocks, the keys whose sum is at most `limit`, and counts them.
  size_t (*select)(const uint8_t* sums, BlockSet blocks, uint8_t limit, KeySet* keys);

  // Lists the marked keys of the given blocks in order, with sums of 0, and counts them. It may
  // write three more.
  size_t (*list)(const KeySet* keys, BlockSet blocks, Candidate* candidates);

  // Puts `axes` coordinates of a point on a fine grid, with all lengths times `factor`. Returns the
  // square of the most by which a key's offsets, as one vector, can exceed its true distance.
  float (*place_span)(const float* point, const StageGrid* grid, size_t axes, float factor,
                      SpanQuery& query);

  // Adds a span's squared offsets to each candidate's sum, in float32. Moves those whose sum is at
  // most `limit` to the front, in order, and counts them.
  size_t (*add_span)(const Span& span, const SpanQuery& query, Candidate* candidates, size_t count,
                     float limit);

  // A float32 squared distance, summed in at least 4 lanes. `size` is a multiple of 32.
  float (*rough_distance)(const float* a, const float* b, size_t size);

  // out += weights * matrix, for a row-major matrix whose `columns` are a multiple of 16.
  void (*combine)(const double* weights, const double* matrix, size_t rows, size_t columns,
                  double* out);

  // The same for kCombinedAtOnce sets of weights, `pitch` apart, into as many rows of `out`.
  void (*combine_several)(const double* weights, size_t pitch, const double* matrix, size_t rows,
                          size_t columns, double* out);

  // Rounds (key - centre) * scale, which must fit 16 bits, to the nearest integers.
  void (*round_finely)(const float* key, const float* centre, float scale, size_t size,
                       int16_t* codes);

  // Writes the (count, kPanelQueries) dot products of (count, 2 pairs) keys with a panel. `count`
  // is a multiple of kProductKeys, and every vector is under 2^15 long.
  void (*multiply)(const int16_t* keys, size_t count, const PanelRow* panel, size_t pairs,
                   int32_t* dots);

  // Lists in order the keys, of at most 256, whose lower bound is within some query's limit, and
  // counts them.
  size_t (*screen)(const Rounded* keys, const int32_t* dots, size_t count, const Panel& panel,
                   const Lanes& limit, uint8_t* near);
};

}  // namespace ecore::knn::kdtree

// The kernels for NEON. A vector is half a row: 2 axes of 16 keys.
//
// The other portable kernels already compile to NEON.
#pragma once

#include <arm_neon.h>

#include "knn/kdtree/kernels_portable.hpp"

namespace ecore::knn::kdtree::neon {

inline void tabulate(const StageQuery& query, size_t rows, GapTables& tables) {
  for (size_t axis = 0; axis < rows * kRowAxes; ++axis) {
    const float32x4_t offset = vdupq_n_f32(query.offset[axis]);
    uint16x4_t squares[4];
    for (size_t i = 0; i < 4; ++i) {
      const size_t cell = 4 * i;
      const float32x4_t low = {low_edge(cell), low_edge(cell + 1), low_edge(cell + 2),
                               low_edge(cell + 3)};
      const float32x4_t high = {high_edge(cell), high_edge(cell + 1), high_edge(cell + 2),
                                high_edge(cell + 3)};
      const float32x4_t gaps = vmaxq_f32(vsubq_f32(vmulq_n_f32(low, query.step[axis]), offset),
                                         vsubq_f32(offset, vmulq_n_f32(high, query.step[axis])));
      // The conversion takes a negative gap, which is inside its cell, to 0.
      const uint16x4_t whole = vqmovn_u32(vcvtq_u32_f32(gaps));
      squares[i] = vshrn_n_u32(vmull_u16(whole, whole), 16);
    }
    vst1q_u8(tables.gaps[axis], vcombine_u8(vqmovn_u16(vcombine_u16(squares[0], squares[1])),
                                            vqmovn_u16(vcombine_u16(squares[2], squares[3]))));
  }
}

// Takes the two halves of a block's sums.
ECORE_INLINE KeySet within(uint8x16_t low, uint8x16_t high, uint8_t limit) {
  const uint8x16_t bits = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  const uint8x16_t limits = vdupq_n_u8(limit);
  uint8x16_t near =
      vpaddq_u8(vandq_u8(vcleq_u8(low, limits), bits), vandq_u8(vcleq_u8(high, limits), bits));
  near = vpaddq_u8(near, near);
  return vgetq_lane_u32(vreinterpretq_u32_u8(vpaddq_u8(near, near)), 0);
}

ECORE_INLINE Survivors add_rows(Stage stage, size_t rows, const GapTables& tables, uint8_t limit,
                                ReadAhead& ahead) {
  const int8x16_t shift = vdupq_n_s8(static_cast<int8_t>(1 - static_cast<int>(stage.fineness)));
  Survivors alive{};
  for (BlockSet left = stage.blocks.set; left; left &= left - 1) {
    ahead.fetch_one();
    const size_t block = lowest_bit(left);
    const uint8_t* bytes = stage.blocks.codes(block);
    uint8x16_t sums[2];
    for (size_t half = 0; half < 2; ++half) {
      uint8x16_t even = vdupq_n_u8(0), odd = even;
      for (size_t row = 0; row < rows; ++row) {
        const uint8x16_t codes = vld1q_u8(bytes + row * kRowBytes + 16 * half);
        even = vqaddq_u8(
            even, vqtbl1q_u8(vld1q_u8(tables.gaps[2 * row]), vandq_u8(codes, vdupq_n_u8(15))));
        odd = vqaddq_u8(odd, vqtbl1q_u8(vld1q_u8(tables.gaps[2 * row + 1]), vshrq_n_u8(codes, 4)));
      }
      const uint8x16_t total =
          stage.fineness ? vshlq_u8(vhaddq_u8(even, odd), shift) : vqaddq_u8(even, odd);
      const size_t first = block * kBlockKeys + 16 * half;
      sums[half] = vqaddq_u8(vld1q_u8(stage.before + first), total);
      vst1q_u8(stage.sums + first, sums[half]);
    }
    const KeySet near = stage.near[block] = within(sums[0], sums[1], limit);
    alive.blocks |= BlockSet{near != 0} << block;
    alive.keys += count_bits(near);
  }
  return alive;
}

inline Survivors add_stage(const Stage& stage, const GapTables& tables, uint8_t limit,
                           ReadAhead& ahead) {
  // The usual number of rows is a constant, so that their loop is unrolled.
  if (stage.blocks.rows == kStageRows) return add_rows(stage, kStageRows, tables, limit, ahead);
  return add_rows(stage, stage.blocks.rows, tables, limit, ahead);
}

inline size_t select(const uint8_t* sums, BlockSet blocks, uint8_t limit, KeySet* keys) {
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest_bit(blocks);
    const uint8_t* some = sums + block * kBlockKeys;
    count += count_bits(keys[block] = within(vld1q_u8(some), vld1q_u8(some + 16), limit));
  }
  return count;
}

inline uint64_t estimate(SignSheet sheet, SignSheet next, const SignLookup& lookup, float limit,
                         float* estimates) {
  uint16x8_t totals[8] = {};  // In the keys' order.
  for (size_t first = 0; first < lookup.rows; first += kSignRowsInByte) {
    uint8x16_t bytes[4] = {};
    for (size_t row = first; row < std::min(first + kSignRowsInByte, lookup.rows); ++row) {
      prefetch(next.row(row));
      const uint8x16_t low = vld1q_u8(lookup.tables + 2 * kCells * row);
      const uint8x16_t high = vld1q_u8(lookup.tables + 2 * kCells * row + kCells);
      for (size_t i = 0; i < 4; ++i) {
        const uint8x16_t signs = vld1q_u8(sheet.row(row) + 16 * i);
        bytes[i] += vqtbl1q_u8(low, signs & 15) + vqtbl1q_u8(high, signs >> 4);
      }
    }
    for (size_t i = 0; i < 4; ++i) {
      totals[i] += vreinterpretq_u16_u8(bytes[i]) & 255;
      totals[4 + i] += vreinterpretq_u16_u8(bytes[i]) >> 8;
    }
  }
  uint16_t sums[kSheetKeys];
  std::memcpy(sums, totals, sizeof sums);
  return portable::estimate_from(sums, sheet, lookup, limit, estimates);
}

inline constexpr Kernels kKernels{portable::sheet_by_sheet<estimate>,
                                  tabulate,
                                  add_stage,
                                  select,
                                  portable::list,
                                  portable::place_span,
                                  portable::add_span,
                                  portable::rough_distance,
                                  portable::combine,
                                  portable::combine_several,
                                  portable::round_finely,
                                  portable::multiply,
                                  portable::screen};

}  // namespace ecore::knn::kdtree::neon

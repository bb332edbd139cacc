// The kernels for NEON. A vector is half a row: 2 axes of 8 keys. Nothing saturates.
//
// The portable quantise and combine already compile to NEON.
#pragma once

#include <arm_neon.h>

#include <cstring>

#include "kernels_portable.hpp"

namespace ecore::kdtree::neon {

// Adds a block's squared differences to `sums`, which hold 4 keys each.
ECORE_INLINE void add_narrow(const Stage& stage, const int8_t* codes, uint32x4_t* sums) {
  for (size_t row = 0; row < stage.rows; ++row) {
    int16_t pair;
    std::memcpy(&pair, stage.narrow() + 2 * row, sizeof pair);
    const int8x16_t query = vreinterpretq_s8_s16(vdupq_n_s16(pair));
    for (size_t half = 0; half < 2; ++half) {
      const int8x16_t keys = vld1q_s8(codes + row * kRowBytes + 16 * half);
      const uint8x16_t gap = vreinterpretq_u8_s8(vabdq_s8(keys, query));
      sums[2 * half] = vpadalq_u16(sums[2 * half], vmull_u8(vget_low_u8(gap), vget_low_u8(gap)));
      sums[2 * half + 1] = vpadalq_u16(sums[2 * half + 1], vmull_high_u8(gap, gap));
    }
  }
}

ECORE_INLINE void add_wide(const Stage& stage, const int8_t* codes, uint32x4_t* sums) {
  for (size_t row = 0; row < stage.rows; ++row) {
    int32_t pair;
    std::memcpy(&pair, stage.wide() + 2 * row, sizeof pair);
    const int16x8_t query = vreinterpretq_s16_s32(vdupq_n_s32(pair));
    for (size_t quarter = 0; quarter < 4; ++quarter) {
      const int16x8_t gap = vsubw_s8(query, vld1_s8(codes + row * kRowBytes + 8 * quarter));
      const int32x4_t squares =
          vpaddq_s32(vmull_s16(vget_low_s16(gap), vget_low_s16(gap)), vmull_high_s16(gap, gap));
      sums[quarter] = vaddq_u32(sums[quarter], vreinterpretq_u32_s32(squares));
    }
  }
}

inline BlockSet add_stage(const Stage& stage, BlockSet blocks, int32_t limit) {
  BlockSet alive = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    uint32x4_t sums[4];
    for (size_t i = 0; i < 4; ++i) {
      sums[i] = vreinterpretq_u32_s32(vld1q_s32(stage.before + block * kBlockKeys + 4 * i));
    }
    if (stage.query->fits) {
      add_narrow(stage, stage.block(block), sums);
    } else {
      add_wide(stage, stage.block(block), sums);
    }
    int32x4_t least = vdupq_n_s32(INT32_MAX);
    for (size_t i = 0; i < 4; ++i) {
      vst1q_s32(stage.sums + block * kBlockKeys + 4 * i, vreinterpretq_s32_u32(sums[i]));
      least = vminq_s32(least, vreinterpretq_s32_u32(sums[i]));
    }
    alive |= BlockSet{vminvq_s32(least) <= limit} << block;
  }
  return alive;
}

inline size_t select(const int32_t* sums, BlockSet blocks, int32_t limit, KeySet* keys) {
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    uint32x4_t set = vdupq_n_u32(0), bits = {1, 2, 4, 8};
    for (size_t i = 0; i < 4; ++i) {
      const int32x4_t four = vld1q_s32(sums + block * kBlockKeys + 4 * i);
      set = vorrq_u32(set, vandq_u32(vcleq_s32(four, vdupq_n_s32(limit)), bits));
      bits = vshlq_n_u32(bits, 4);
    }
    keys[block] = static_cast<KeySet>(vaddvq_u32(set));
    count += static_cast<size_t>(__builtin_popcount(keys[block]));
  }
  return count;
}

inline constexpr Kernels kKernels{portable::quantise, add_stage, select, portable::combine};

}  // namespace ecore::kdtree::neon

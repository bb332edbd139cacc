// The kernels for NEON. A vector is one axis of 8 keys, in 16-bit lanes.
//
// The other portable kernels already compile to NEON.
#pragma once

#include <arm_neon.h>

#include "knn/kdtree/kernels_portable.hpp"

namespace ecore::knn::kdtree::neon {

inline BlockSet add_stage(const Stage& given, const QueryCodes& query, BlockSet blocks,
                          int32_t limit) {
  Stage stage = given;
  BlockSet alive = 0;
  for (; blocks; blocks &= blocks - 1) {
    stage.prefetch_next();
    const size_t block = lowest_bit(blocks);
    const uint8_t* bytes = stage.block(block);
    // Flipping the top bit takes the bias off, so the query's `bias` is not needed.
    int16x8_t dots[2] = {vdupq_n_s16(0), vdupq_n_s16(0)};
    for (size_t row = 0; row < stage.rows; ++row) {
      const uint8x16x2_t axes = vld2q_u8(bytes + (1 + row) * kRowBytes);
      for (size_t i = 0; i < 2; ++i) {
        const int8x16_t codes = vreinterpretq_s8_u8(veorq_u8(axes.val[i], vdupq_n_u8(kCodeBias)));
        const int8x16_t factor = vdupq_n_s8(query.code(2 * row + i));
        dots[0] = vmlal_s8(dots[0], vget_low_s8(codes), vget_low_s8(factor));
        dots[1] = vmlal_high_s8(dots[1], codes, factor);
      }
    }
    int32x4_t least = vdupq_n_s32(INT32_MAX);
    for (size_t i = 0; i < 4; ++i) {
      const int16x4_t norms = vreinterpret_s16_u8(vld1_u8(bytes + 8 * i));
      const int16x4_t four = i % 2 ? vget_high_s16(dots[i / 2]) : vget_low_s16(dots[i / 2]);
      const int32x4_t before = vld1q_s32(stage.before + block * kBlockKeys + 4 * i);
      const int32x4_t sums = vmlsl_n_s16(vmlal_n_s16(before, norms, 16), four, query.step);
      vst1q_s32(stage.sums + block * kBlockKeys + 4 * i, sums);
      least = vminq_s32(least, sums);
    }
    alive |= BlockSet{vminvq_s32(least) <= limit} << block;
  }
  return alive;
}

inline size_t select(const int32_t* sums, BlockSet blocks, int32_t limit, KeySet* keys) {
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest_bit(blocks);
    uint32x4_t set = vdupq_n_u32(0), bits = {1, 2, 4, 8};
    for (size_t i = 0; i < 4; ++i) {
      const int32x4_t four = vld1q_s32(sums + block * kBlockKeys + 4 * i);
      set = vorrq_u32(set, vandq_u32(vcleq_s32(four, vdupq_n_s32(limit)), bits));
      bits = vshlq_n_u32(bits, 4);
    }
    keys[block] = static_cast<KeySet>(vaddvq_u32(set));
    count += count_bits(keys[block]);
  }
  return count;
}

inline constexpr Kernels kKernels{
    add_stage,         select, portable::rough_distance, portable::combine, portable::round_finely,
    portable::multiply};

}  // namespace ecore::knn::kdtree::neon

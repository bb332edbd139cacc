// The kernels for AVX-512. A vector is two rows of codes, or the sums of a whole block.
//
// The arithmetic is that of the AVX2 kernels, which also serve where width gains little.
#pragma once

#include "kernels_avx2.hpp"

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace ecore::kdtree::avx512 {

// Returns 1 if any of the block's new sums is within the limit.
ECORE_TARGET_AVX512 ECORE_INLINE BlockSet add_to_sums(const Stage& stage, size_t block,
                                                      __m512i squares, __m512i limit) {
  const __m512i before = _mm512_loadu_si512(stage.before + block * kBlockKeys);
  const __m512i sums = _mm512_add_epi32(before, squares);
  _mm512_storeu_si512(stage.sums + block * kBlockKeys, sums);
  return _mm512_cmple_epi32_mask(sums, limit) != 0;
}

template <size_t Rows>
ECORE_TARGET_AVX512 ECORE_INLINE BlockSet add_narrow(Stage stage, BlockSet blocks, __m512i limit) {
  stage.rows = Rows;
  __m512i query[Rows / 2];
  for (size_t i = 0; i < Rows / 2; ++i) {
    const __m512i even_row = _mm512_set1_epi16(avx2::read<int16_t>(stage.narrow() + 4 * i));
    const __m256i odd_row = _mm256_set1_epi16(avx2::read<int16_t>(stage.narrow() + 4 * i + 2));
    query[i] = _mm512_inserti64x4(even_row, odd_row, 1);
  }
  BlockSet alive = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    const int8_t* codes = stage.block(block);
    __m512i sum = _mm512_setzero_si512();
    for (size_t i = 0; i < Rows / 2; ++i) {
      const __m512i keys = _mm512_loadu_si512(codes + 2 * i * kRowBytes);
      const __m512i difference = _mm512_subs_epi8(query[i], keys);
      const __m512i gap = _mm512_min_epu8(_mm512_abs_epi8(difference), _mm512_set1_epi8(127));
      sum = _mm512_adds_epu16(sum, _mm512_maddubs_epi16(gap, gap));
    }
    const __m256i both_rows =
        _mm256_adds_epu16(_mm512_castsi512_si256(sum), _mm512_extracti64x4_epi64(sum, 1));
    alive |= add_to_sums(stage, block, _mm512_cvtepu16_epi32(both_rows), limit) << block;
  }
  return alive;
}

ECORE_TARGET_AVX512 ECORE_INLINE BlockSet add_wide(const Stage& stage, BlockSet blocks,
                                                   __m512i limit) {
  BlockSet alive = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    const int8_t* codes = stage.block(block);
    __m512i sum = _mm512_setzero_si512();
    for (size_t row = 0; row < stage.rows; ++row) {
      const __m512i query = _mm512_set1_epi32(avx2::read<int32_t>(stage.wide() + 2 * row));
      const __m512i keys = _mm512_cvtepi8_epi16(avx2::load(codes + row * kRowBytes));
      const __m512i difference = _mm512_sub_epi16(keys, query);
      sum = _mm512_add_epi32(sum, _mm512_madd_epi16(difference, difference));
    }
    alive |= add_to_sums(stage, block, sum, limit) << block;
  }
  return alive;
}

ECORE_TARGET_AVX512 inline BlockSet add_stage(const Stage& stage, BlockSet blocks, int32_t limit) {
  const __m512i limits = _mm512_set1_epi32(limit);
  if (!stage.query->fits) return add_wide(stage, blocks, limits);
  if (stage.rows == 8) return add_narrow<8>(stage, blocks, limits);
  if (stage.rows == 2) return add_narrow<2>(stage, blocks, limits);
  if (stage.rows == 4) return add_narrow<4>(stage, blocks, limits);
  return add_narrow<6>(stage, blocks, limits);
}

ECORE_TARGET_AVX512 inline size_t select(const int32_t* sums, BlockSet blocks, int32_t limit,
                                         KeySet* keys) {
  const __m512i limits = _mm512_set1_epi32(limit);
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    keys[block] = _mm512_cmple_epi32_mask(_mm512_loadu_si512(sums + block * kBlockKeys), limits);
    count += static_cast<size_t>(__builtin_popcount(keys[block]));
  }
  return count;
}

inline constexpr Kernels kKernels{avx2::quantise, add_stage, select, avx2::combine};

}  // namespace ecore::kdtree::avx512

#pragma GCC diagnostic pop

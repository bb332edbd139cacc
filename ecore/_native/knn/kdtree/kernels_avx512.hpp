// The kernels for AVX-512. A vector is two rows of codes.
//
// Only the lookups are wider than in the AVX2 kernels, which do the rest.
#pragma once

#include "knn/kdtree/kernels_avx2.hpp"

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace ecore::knn::kdtree::avx512 {

// Totals the gaps of a block's even axes, or with `Odd` those of its odd ones.
template <bool Odd>
ECORE_TARGET_AVX512 ECORE_INLINE __m256i total(const uint8_t* bytes, const __m512i* gaps) {
  __m512i halves = _mm512_setzero_si512();
  for (size_t row = 0; row < kStageRows; row += 2) {
    __m512i codes = _mm512_loadu_si512(bytes + row * kRowBytes);
    codes = _mm512_and_si512(Odd ? _mm512_srli_epi16(codes, 4) : codes, _mm512_set1_epi8(15));
    halves = _mm512_adds_epu8(halves, _mm512_shuffle_epi8(gaps[row + Odd], codes));
  }
  return _mm256_adds_epu8(_mm512_castsi512_si256(halves), _mm512_extracti64x4_epi64(halves, 1));
}

ECORE_TARGET_AVX512 inline Survivors add_stage(const Stage& given, const GapTables& tables,
                                               uint8_t limit, ReadAhead& ahead) {
  if (given.blocks.rows != kStageRows) return avx2::add_stage(given, tables, limit, ahead);
  const Stage stage = given;
  // For each pair of rows, the tables of their even axes and then those of their odd ones.
  __m512i gaps[kStageRows];
  for (size_t i = 0; i < kStageRows; ++i) {
    const size_t axis = i / 2 * 2 * kRowAxes + i % 2;
    gaps[i] = _mm512_inserti64x4(_mm512_castsi256_si512(avx2::load(tables.gaps[axis])),
                                 avx2::load(tables.gaps[axis + kRowAxes]), 1);
  }
  const __m256i limits = _mm256_set1_epi8(static_cast<char>(limit));
  size_t keys = 0;
  for (BlockSet left = stage.blocks.set; left; left &= left - 1) {
    ahead.fetch_one();
    const size_t block = lowest_bit(left);
    const uint8_t* bytes = stage.blocks.codes(block);
    const __m256i even = total<false>(bytes, gaps), odd = total<true>(bytes, gaps);
    keys += stage.fineness ? avx2::add_totals<true>(stage, block, even, odd, limits)
                           : avx2::add_totals<false>(stage, block, even, odd, limits);
  }
  return {avx2::blocks_with_near_keys(stage), keys};
}

inline constexpr Kernels kKernels{avx2::tabulate,       add_stage,        avx2::select,
                                  avx2::list,           avx2::place_span, avx2::add_span,
                                  avx2::rough_distance, avx2::combine,    avx2::round_finely,
                                  avx2::multiply};

}  // namespace ecore::knn::kdtree::avx512

#pragma GCC diagnostic pop

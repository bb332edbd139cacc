// The kernels for AVX-512. A vector is two rows of codes.
//
// Only the dot products are wider than in the AVX2 kernels, which do the rest.
#pragma once

#include "knn/kdtree/kernels_avx2.hpp"

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace ecore::knn::kdtree::avx512 {

ECORE_TARGET_AVX512 inline BlockSet add_stage(const Stage& given, const QueryCodes& query,
                                              BlockSet blocks, int32_t limit) {
  constexpr size_t kRows = kStageAxes / 2;
  if (given.rows != kRows) return avx2::add_stage(given, query, blocks, limit);
  Stage stage = given;
  stage.rows = kRows;
  __m512i pairs[kRows / 2];
  for (size_t i = 0; i < kRows / 2; ++i) {
    pairs[i] = _mm512_inserti64x4(_mm512_set1_epi16(query.pair(2 * i)),
                                  _mm256_set1_epi16(query.pair(2 * i + 1)), 1);
  }
  const __m256i bias = _mm256_set1_epi16(query.bias), factors = avx2::factors_of(query);
  const __m256i limits = _mm256_set1_epi32(limit);
  avx2::Verdicts verdicts;
  for (BlockSet left = blocks; left; left &= left - 1) {
    stage.prefetch_next();
    const size_t block = lowest_bit(left);
    const uint8_t* bytes = stage.block(block);
    __m512i halves = _mm512_setzero_si512();
    for (size_t i = 0; i < kRows / 2; ++i) {
      const __m512i codes = _mm512_loadu_si512(bytes + (1 + 2 * i) * kRowBytes);
      halves = _mm512_add_epi16(halves, _mm512_maddubs_epi16(codes, pairs[i]));
    }
    const __m256i dots = _mm256_add_epi16(_mm256_add_epi16(bias, _mm512_castsi512_si256(halves)),
                                          _mm512_extracti64x4_epi64(halves, 1));
    verdicts.bytes[block] =
        avx2::add_to_sums(stage, block, avx2::load(bytes), dots, factors, limits);
  }
  return verdicts.alive_among(blocks);
}

inline constexpr Kernels kKernels{add_stage,     avx2::select,       avx2::rough_distance,
                                  avx2::combine, avx2::round_finely, avx2::multiply};

}  // namespace ecore::knn::kdtree::avx512

#pragma GCC diagnostic pop

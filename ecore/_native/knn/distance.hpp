// The one squared distance that every backend reports.
//
// Coordinate i's difference is squared in float64 and added to lane i mod 8. The lanes are then
// summed as ((0+4) + (2+6)) + ((1+5) + (3+7)). The build forbids fused multiply-adds, so every
// SIMD level gives the same bits. The relative error is below (dim / 8 + 6) * 2^-53.
#pragma once

#include <cstddef>

#include "base/runtime.hpp"

#ifdef ECORE_X86
#include <immintrin.h>
#endif

namespace ecore::knn {

inline double squared_distance_portable(const float* a, const float* b, size_t dim) {
  double lanes[8] = {};
  const auto add = [&](size_t block, size_t lane) {
    const double difference = double{a[block + lane]} - double{b[block + lane]};
    lanes[lane] += difference * difference;
  };
  size_t i = 0;
  for (; i + 8 <= dim; i += 8) {
    for (size_t lane = 0; lane < 8; ++lane) add(i, lane);
  }
  for (size_t lane = 0; i + lane < dim; ++lane) add(i, lane);
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
         ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

#ifdef ECORE_X86
ECORE_TARGET_AVX2 ECORE_INLINE __m256d add_squared_differences(__m256d sum, __m128 a, __m128 b) {
  const __m256d difference = _mm256_sub_pd(_mm256_cvtps_pd(a), _mm256_cvtps_pd(b));
  return _mm256_add_pd(sum, _mm256_mul_pd(difference, difference));
}

ECORE_TARGET_AVX2 inline double squared_distance_avx2(const float* a, const float* b, size_t dim) {
  __m256d low = _mm256_setzero_pd(), high = low;
  size_t i = 0;
  for (; i + 8 <= dim; i += 8) {
    low = add_squared_differences(low, _mm_loadu_ps(a + i), _mm_loadu_ps(b + i));
    high = add_squared_differences(high, _mm_loadu_ps(a + i + 4), _mm_loadu_ps(b + i + 4));
  }
  if (i < dim) {
    const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(dim - i)),
                                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    const __m256 x = _mm256_maskload_ps(a + i, mask), y = _mm256_maskload_ps(b + i, mask);
    low = add_squared_differences(low, _mm256_castps256_ps128(x), _mm256_castps256_ps128(y));
    high = add_squared_differences(high, _mm256_extractf128_ps(x, 1), _mm256_extractf128_ps(y, 1));
  }
  const __m256d four = _mm256_add_pd(low, high);
  const __m128d two = _mm_add_pd(_mm256_castpd256_pd128(four), _mm256_extractf128_pd(four, 1));
  return _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)));
}
#endif

using DistanceKernel = double (*)(const float* a, const float* b, size_t dim);

inline DistanceKernel distance_kernel() {
#ifdef ECORE_X86
  if (use_avx2()) return squared_distance_avx2;
#endif
  return squared_distance_portable;
}

inline double squared_distance(const float* a, const float* b, size_t dim) {
  return distance_kernel()(a, b, dim);
}

}  // namespace ecore::knn

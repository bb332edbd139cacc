// The one squared distance that every backend reports.
//
// Coordinate i's difference is squared in float64 and added to lane i mod 8. The lanes are then
// summed as ((0+4) + (2+6)) + ((1+5) + (3+7)). The build forbids fused multiply-adds, so every
// SIMD level gives the same bits. The relative error is below (dim / 8 + 6) * 2^-53.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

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

ECORE_TARGET_AVX2 ECORE_INLINE __m256i first_lanes(size_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

ECORE_TARGET_AVX2 inline double squared_distance_avx2(const float* a, const float* b, size_t dim) {
  __m256d low = _mm256_setzero_pd(), high = low;
  size_t i = 0;
  for (; i + 8 <= dim; i += 8) {
    low = add_squared_differences(low, _mm_loadu_ps(a + i), _mm_loadu_ps(b + i));
    high = add_squared_differences(high, _mm_loadu_ps(a + i + 4), _mm_loadu_ps(b + i + 4));
  }
  if (i < dim) {
    const __m256i mask = first_lanes(dim - i);
    const __m256 x = _mm256_maskload_ps(a + i, mask), y = _mm256_maskload_ps(b + i, mask);
    low = add_squared_differences(low, _mm256_castps256_ps128(x), _mm256_castps256_ps128(y));
    high = add_squared_differences(high, _mm256_extractf128_ps(x, 1), _mm256_extractf128_ps(y, 1));
  }
  const __m256d four = _mm256_add_pd(low, high);
  const __m128d two = _mm_add_pd(_mm256_castpd256_pd128(four), _mm256_extractf128_pd(four, 1));
  return _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)));
}

// The plain conversion draws a false warning from GCC 12.
ECORE_TARGET_AVX512 ECORE_INLINE __m512d widened(__m256 x) { return _mm512_maskz_cvtps_pd(255, x); }

// The sums of a's halves, and then of b's.
ECORE_TARGET_AVX2 ECORE_INLINE __m256d halved(__m256d a, __m256d b) {
  return _mm256_permute2f128_pd(a, b, 0x20) + _mm256_permute2f128_pd(a, b, 0x31);
}

// Four keys at a time, which share the query's conversion. The last four may repeat one.
ECORE_TARGET_AVX512 inline void squared_distances_avx512(const float* query, const float* keys,
                                                         size_t dim, const uint16_t* rows,
                                                         size_t count, double* distances) {
  using Doubles = double __attribute__((vector_size(64)));
  const __m256i tail = first_lanes(dim % 8);
  for (size_t first = 0; first < count; first += 4) {
    const float* key[4];
    for (size_t j = 0; j < 4; ++j) key[j] = keys + rows[std::min(first + j, count - 1)] * dim;
    Doubles sums[4] = {};
    size_t i = 0;
    for (; i + 8 <= dim; i += 8) {
      const Doubles own = widened(_mm256_loadu_ps(query + i));
      for (size_t j = 0; j < 4; ++j) {
        const Doubles difference = own - widened(_mm256_loadu_ps(key[j] + i));
        sums[j] += difference * difference;
      }
    }
    if (i < dim) {
      const Doubles own = widened(_mm256_maskload_ps(query + i, tail));
      for (size_t j = 0; j < 4; ++j) {
        const Doubles difference = own - widened(_mm256_maskload_ps(key[j] + i, tail));
        sums[j] += difference * difference;
      }
    }
    __m256d fours[4];
    for (size_t j = 0; j < 4; ++j) {
      const Doubles x = sums[j];
      fours[j] = __m256d{x[0], x[1], x[2], x[3]} + __m256d{x[4], x[5], x[6], x[7]};
    }
    _mm256_storeu_pd(distances + first,
                     _mm256_hadd_pd(halved(fours[0], fours[2]), halved(fours[1], fours[3])));
  }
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

// The distances to some rows of (any, dim) keys. It may write up to a multiple of four.
inline void squared_distances(const float* query, const float* keys, size_t dim,
                              const uint16_t* rows, size_t count, double* distances) {
#ifdef ECORE_X86
  if (simd_level() == Simd::avx512)
    return squared_distances_avx512(query, keys, dim, rows, count, distances);
#endif
  const DistanceKernel distance = distance_kernel();
  for (size_t i = 0; i < count; ++i) distances[i] = distance(query, keys + rows[i] * dim, dim);
}

}  // namespace ecore::knn

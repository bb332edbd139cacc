// The kernels for AVX2. A vector is one row: 2 axes of 16 keys.
//
// While the query's codes fit a byte, a row takes five instructions, which can only saturate
// downwards. A query far outside the leaf's grid takes the exact 16-bit route, at half the speed.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "layout.hpp"
#include "runtime.hpp"

namespace ecore::kdtree::avx2 {

ECORE_TARGET_AVX2 ECORE_INLINE __m256i load(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

ECORE_TARGET_AVX2 ECORE_INLINE void store(void* to, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), value);
}

template <class Word>
ECORE_INLINE Word read(const void* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

ECORE_TARGET_AVX2 inline void quantise(const float* point, const float* origin, float scale,
                                       float limit, size_t axes, QueryCodes& codes) {
  const __m256 factor = _mm256_set1_ps(scale);
  const __m256 high = _mm256_set1_ps(limit), low = _mm256_set1_ps(-limit);
  __m256i magnitudes = _mm256_setzero_si256();
  for (size_t i = 0; i < axes; i += 16) {
    __m256i halves[2];
    for (size_t half = 0; half < 2; ++half) {
      const size_t at = i + 8 * half;
      const __m256 offset =
          _mm256_sub_ps(_mm256_loadu_ps(point + at), _mm256_loadu_ps(origin + at));
      const __m256 steps = _mm256_mul_ps(offset, factor);
      halves[half] = _mm256_cvtps_epi32(_mm256_max_ps(_mm256_min_ps(steps, high), low));
    }
    const __m256i wide = _mm256_permute4x64_epi64(_mm256_packs_epi32(halves[0], halves[1]), 0xD8);
    store(codes.wide + i, wide);
    _mm_store_si128(
        reinterpret_cast<__m128i*>(codes.narrow + i),
        _mm_packs_epi16(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
    magnitudes = _mm256_or_si256(magnitudes, _mm256_abs_epi16(wide));
  }
  codes.fits = _mm256_testz_si256(magnitudes, _mm256_set1_epi16(~127));
}

// Adds to the sums of a block's first and last 8 keys. Returns 1 if any is within the limit.
ECORE_TARGET_AVX2 ECORE_INLINE BlockSet add_to_sums(const Stage& stage, size_t block, __m256i first,
                                                    __m256i last, __m256i limit) {
  first = _mm256_add_epi32(first, load(stage.before + block * kBlockKeys));
  last = _mm256_add_epi32(last, load(stage.before + block * kBlockKeys + 8));
  store(stage.sums + block * kBlockKeys, first);
  store(stage.sums + block * kBlockKeys + 8, last);
  return _mm256_movemask_epi8(_mm256_cmpgt_epi32(_mm256_min_epi32(first, last), limit)) != -1;
}

template <size_t Rows>
ECORE_TARGET_AVX2 ECORE_INLINE BlockSet add_narrow(Stage stage, BlockSet blocks, __m256i limit) {
  stage.rows = Rows;
  __m256i query[Rows];
  for (size_t row = 0; row < Rows; ++row) {
    query[row] = _mm256_set1_epi16(read<int16_t>(stage.narrow() + 2 * row));
  }
  BlockSet alive = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    const int8_t* codes = stage.block(block);
    __m256i sum = _mm256_setzero_si256();
    for (size_t row = 0; row < Rows; ++row) {
      // The gap is capped at 127 because maddubs reads its second operand as signed.
      const __m256i difference = _mm256_subs_epi8(query[row], load(codes + row * kRowBytes));
      const __m256i gap = _mm256_min_epu8(_mm256_abs_epi8(difference), _mm256_set1_epi8(127));
      const __m256i squares = _mm256_maddubs_epi16(gap, gap);
      sum = row == 0 ? squares : _mm256_adds_epu16(sum, squares);
    }
    const __m256i first = _mm256_cvtepu16_epi32(_mm256_castsi256_si128(sum));
    const __m256i last = _mm256_cvtepu16_epi32(_mm256_extracti128_si256(sum, 1));
    alive |= add_to_sums(stage, block, first, last, limit) << block;
  }
  return alive;
}

ECORE_TARGET_AVX2 ECORE_INLINE BlockSet add_wide(const Stage& stage, BlockSet blocks,
                                                 __m256i limit) {
  BlockSet alive = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    const auto* codes = reinterpret_cast<const __m128i*>(stage.block(block));
    __m256i sums[2] = {};
    for (size_t row = 0; row < stage.rows; ++row) {
      const __m256i query = _mm256_set1_epi32(read<int32_t>(stage.wide() + 2 * row));
      for (size_t half = 0; half < 2; ++half) {
        const __m256i keys = _mm256_cvtepi8_epi16(_mm_loadu_si128(codes + 2 * row + half));
        const __m256i difference = _mm256_sub_epi16(keys, query);
        sums[half] = _mm256_add_epi32(sums[half], _mm256_madd_epi16(difference, difference));
      }
    }
    alive |= add_to_sums(stage, block, sums[0], sums[1], limit) << block;
  }
  return alive;
}

ECORE_TARGET_AVX2 inline BlockSet add_stage(const Stage& stage, BlockSet blocks, int32_t limit) {
  const __m256i limits = _mm256_set1_epi32(limit);
  if (!stage.query->fits) return add_wide(stage, blocks, limits);
  if (stage.rows == 8) return add_narrow<8>(stage, blocks, limits);
  if (stage.rows == 2) return add_narrow<2>(stage, blocks, limits);
  if (stage.rows == 4) return add_narrow<4>(stage, blocks, limits);
  return add_narrow<6>(stage, blocks, limits);
}

ECORE_TARGET_AVX2 inline size_t select(const int32_t* sums, BlockSet blocks, int32_t limit,
                                       KeySet* keys) {
  const __m256i limits = _mm256_set1_epi32(limit);
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    const __m256i first = _mm256_cmpgt_epi32(load(sums + block * kBlockKeys), limits);
    const __m256i last = _mm256_cmpgt_epi32(load(sums + block * kBlockKeys + 8), limits);
    const int far = _mm256_movemask_ps(_mm256_castsi256_ps(first)) |
                    _mm256_movemask_ps(_mm256_castsi256_ps(last)) << 8;
    keys[block] = static_cast<KeySet>(~far);
    count += static_cast<size_t>(__builtin_popcount(keys[block]));
  }
  return count;
}

template <size_t Vectors>
ECORE_TARGET_AVX2 ECORE_INLINE void combine_columns(const double* weights, const double* matrix,
                                                    size_t rows, size_t columns, double* out) {
  __m256d sums[Vectors];
  for (size_t i = 0; i < Vectors; ++i) sums[i] = _mm256_loadu_pd(out + 4 * i);
  for (size_t row = 0; row < rows; ++row) {
    const __m256d weight = _mm256_set1_pd(weights[row]);
    for (size_t i = 0; i < Vectors; ++i) {
      sums[i] = _mm256_fmadd_pd(_mm256_loadu_pd(matrix + row * columns + 4 * i), weight, sums[i]);
    }
  }
  for (size_t i = 0; i < Vectors; ++i) _mm256_storeu_pd(out + 4 * i, sums[i]);
}

ECORE_TARGET_AVX2 inline void combine(const double* weights, const double* matrix, size_t rows,
                                      size_t columns, double* out) {
  size_t first = 0;
  for (; first + 32 <= columns; first += 32) {
    combine_columns<8>(weights, matrix + first, rows, columns, out + first);
  }
  if (first < columns) combine_columns<4>(weights, matrix + first, rows, columns, out + first);
}

inline constexpr Kernels kKernels{quantise, add_stage, select, combine};

}  // namespace ecore::kdtree::avx2

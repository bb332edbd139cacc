// The kernels for AVX2. A vector is one row: 2 axes of 16 keys.
//
// A row costs one multiplication and one addition. A block's sums are kept in the order that
// unpacking gives: keys 0-3 and 8-11, then 4-7 and 12-15.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "base/runtime.hpp"
#include "knn/kdtree/float4.hpp"
#include "knn/kdtree/kernels_portable.hpp"
#include "knn/kdtree/layout.hpp"

namespace ecore::knn::kdtree::avx2 {

ECORE_TARGET_AVX2 ECORE_INLINE __m256i load(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

ECORE_TARGET_AVX2 ECORE_INLINE void store(void* to, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), value);
}

// What madd multiplies each (norm, dot product) by.
ECORE_TARGET_AVX2 ECORE_INLINE __m256i factors_of(const QueryCodes& query) {
  return _mm256_set1_epi32(16 - query.step * 65536);
}

// Each block's verdict: 0xFF if all its sums are over the limit. Kept as bytes and gathered once,
// since bit arithmetic in the loop would wait for every block and clog the integer scheduler.
struct Verdicts {
  ECORE_TARGET_AVX2 ECORE_INLINE BlockSet alive_among(BlockSet blocks) const {
    const __m256i far = _mm256_set1_epi8(-1);
    const auto low =
        static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(load(bytes), far)));
    const auto high =
        static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(load(bytes + 32), far)));
    return blocks & ~(BlockSet{high} << 32 | low);
  }

  alignas(32) uint8_t bytes[64] = {};
};

// Returns the block's verdict.
ECORE_TARGET_AVX2 ECORE_INLINE uint8_t add_to_sums(const Stage& stage, size_t block, __m256i norms,
                                                   __m256i dots, __m256i factors, __m256i limit) {
  __m256i low = _mm256_madd_epi16(_mm256_unpacklo_epi16(norms, dots), factors);
  __m256i high = _mm256_madd_epi16(_mm256_unpackhi_epi16(norms, dots), factors);
  low = _mm256_add_epi32(low, load(stage.before + block * kBlockKeys));
  high = _mm256_add_epi32(high, load(stage.before + block * kBlockKeys + 8));
  store(stage.sums + block * kBlockKeys, low);
  store(stage.sums + block * kBlockKeys + 8, high);
  const __m256i far = _mm256_cmpgt_epi32(_mm256_min_epi32(low, high), limit);
  return static_cast<uint8_t>(_mm256_movemask_ps(_mm256_castsi256_ps(far)));
}

template <size_t Rows>
ECORE_TARGET_AVX2 ECORE_INLINE BlockSet add_rows(Stage stage, const QueryCodes& query,
                                                 BlockSet blocks, int32_t limit) {
  stage.rows = Rows;
  __m256i pairs[Rows];
  for (size_t row = 0; row < Rows; ++row) pairs[row] = _mm256_set1_epi16(query.pair(row));
  const __m256i bias = _mm256_set1_epi16(query.bias), factors = factors_of(query);
  const __m256i limits = _mm256_set1_epi32(limit);
  Verdicts verdicts;
  for (BlockSet left = blocks; left; left &= left - 1) {
    stage.prefetch_next();
    const size_t block = lowest_bit(left);
    const uint8_t* bytes = stage.block(block);
    __m256i dots = bias;
    for (size_t row = 0; row < Rows; ++row) {
      const __m256i codes = load(bytes + (1 + row) * kRowBytes);
      dots = _mm256_add_epi16(dots, _mm256_maddubs_epi16(codes, pairs[row]));
    }
    verdicts.bytes[block] = add_to_sums(stage, block, load(bytes), dots, factors, limits);
  }
  return verdicts.alive_among(blocks);
}

ECORE_TARGET_AVX2 inline BlockSet add_stage(const Stage& stage, const QueryCodes& query,
                                            BlockSet blocks, int32_t limit) {
  if (stage.rows == 8) return add_rows<8>(stage, query, blocks, limit);
  if (stage.rows == 2) return add_rows<2>(stage, query, blocks, limit);
  if (stage.rows == 4) return add_rows<4>(stage, query, blocks, limit);
  return add_rows<6>(stage, query, blocks, limit);
}

ECORE_TARGET_AVX2 inline size_t select(const int32_t* sums, BlockSet blocks, int32_t limit,
                                       KeySet* keys) {
  const __m256i limits = _mm256_set1_epi32(limit);
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest_bit(blocks);
    const __m256i low = _mm256_cmpgt_epi32(load(sums + block * kBlockKeys), limits);
    const __m256i high = _mm256_cmpgt_epi32(load(sums + block * kBlockKeys + 8), limits);
    const __m256i far = _mm256_packs_epi32(low, high);
    const __m128i bytes =
        _mm_packs_epi16(_mm256_castsi256_si128(far), _mm256_extracti128_si256(far, 1));
    const auto near = static_cast<uint32_t>(_mm_movemask_epi8(bytes) ^ 0xFFFF);
    keys[block] = static_cast<KeySet>(near);
    count += count_bits(near);
  }
  return count;
}

ECORE_TARGET_AVX2 inline float rough_distance(const float* a, const float* b, size_t size) {
  __m256 sums[4] = {};
  for (size_t first = 0; first < size; first += 32) {
    for (size_t i = 0; i < 4; ++i) {
      const size_t at = first + 8 * i;
      const __m256 difference = _mm256_sub_ps(_mm256_loadu_ps(a + at), _mm256_loadu_ps(b + at));
      sums[i] = _mm256_fmadd_ps(difference, difference, sums[i]);
    }
  }
  const __m256 sum =
      _mm256_add_ps(_mm256_add_ps(sums[0], sums[1]), _mm256_add_ps(sums[2], sums[3]));
  return sum4(_mm_add_ps(_mm256_castps256_ps128(sum), _mm256_extractf128_ps(sum, 1)));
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

// The portable loop, compiled for wider vectors.
ECORE_TARGET_AVX2 inline void round_finely(const float* key, const float* centre, float scale,
                                           size_t size, int16_t* codes) {
  portable::round_finely(key, centre, scale, size, codes);
}

using Int8 = int32_t __attribute__((vector_size(32)));  // GCC copies __m256i sums at each step.

ECORE_TARGET_AVX2 inline void multiply(const int16_t* keys, size_t count, const PanelRow* panel,
                                       size_t pairs, int32_t* dots) {
  for (size_t first = 0; first < count; first += kProductKeys) {
    Int8 sums[kProductKeys][2] = {};
    size_t pair = 0;
    do {
      const __m256i low = load(panel[pair].codes), high = load(panel[pair].codes + 8);
      for (size_t i = 0; i < kProductKeys; ++i) {
        int32_t both;
        std::memcpy(&both, keys + 2 * ((first + i) * pairs + pair), sizeof both);
        const __m256i key = _mm256_set1_epi32(both);
        sums[i][0] += reinterpret_cast<Int8>(_mm256_madd_epi16(key, low));
        sums[i][1] += reinterpret_cast<Int8>(_mm256_madd_epi16(key, high));
      }
    } while (++pair < pairs);
    for (size_t i = 0; i < kProductKeys; ++i) {
      store(dots + (first + i) * kPanelQueries, reinterpret_cast<__m256i>(sums[i][0]));
      store(dots + (first + i) * kPanelQueries + 8, reinterpret_cast<__m256i>(sums[i][1]));
    }
  }
}

inline constexpr Kernels kKernels{add_stage, select,       rough_distance,
                                  combine,   round_finely, multiply};

}  // namespace ecore::knn::kdtree::avx2

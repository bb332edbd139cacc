// The kernels for AVX-512. A vector is two rows of codes.
//
// The AVX2 kernels do what gains nothing from being wider.
#pragma once

#include "knn/kdtree/kernels_avx2.hpp"

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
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

ECORE_TARGET_AVX512 ECORE_INLINE __m512i add_squared_offsets(__m512i sums, __m512i raised,
                                                             const SpanQuery& query, size_t first) {
  const __m512i offsets =
      _mm512_sub_epi16(_mm512_mulhi_epu16(raised, _mm512_loadu_si512(query.weight + first)),
                       _mm512_loadu_si512(query.place + first));
  return _mm512_dpwssd_epi32(sums, offsets, offsets);
}

ECORE_TARGET_AVX512 inline size_t add_span(const Span& given, const SpanQuery& query,
                                           Candidate* candidates, size_t count, float limit) {
  if (given.axes % kCacheLine) return avx2::add_span(given, query, candidates, count, limit);
  const Span span = given;
  const float squared_unit = query.squared_unit;
  // Unpacking takes 8 bytes from each 16, so this order of the eights leaves the axes in order.
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), zero = _mm512_setzero_si512();
  size_t kept = 0;
  for (size_t i = 0; i < count; ++i) {
    Candidate candidate = candidates[i];
    const uint8_t* codes = span.codes(candidate.key);
    const uint8_t* later = span.codes(candidates[std::min(i + kCandidatesAhead, count - 1)].key);
    __m512i low = zero, high = zero;
    for (size_t first = 0; first < span.axes; first += kCacheLine) {
      prefetch_far(later + first);
      const __m512i bytes = _mm512_permutexvar_epi64(order, _mm512_loadu_si512(codes + first));
      low = add_squared_offsets(low, _mm512_unpacklo_epi8(zero, bytes), query, first);
      high = add_squared_offsets(high, _mm512_unpackhi_epi8(zero, bytes), query, first + 32);
    }
    const __m512i both = _mm512_add_epi32(low, high);
    const __m256i sums =
        _mm256_add_epi32(_mm512_castsi512_si256(both), _mm512_extracti64x4_epi64(both, 1));
    candidate.sum += avx2::sum8(_mm256_cvtepi32_ps(sums)) * squared_unit;
    candidates[kept] = candidate;
    kept += candidate.sum <= limit;
  }
  return kept;
}

using Int16 = int32_t __attribute__((vector_size(64)));  // GCC copies __m512i sums at each step.

template <size_t Keys>
ECORE_TARGET_AVX512 ECORE_INLINE void multiply_keys(const int16_t* keys, const PanelRow* panel,
                                                    size_t pairs, int32_t* dots) {
  Int16 sums[Keys] = {};
  size_t pair = 0;
  do {
    const __m512i queries = _mm512_loadu_si512(panel[pair].codes);
    for (size_t i = 0; i < Keys; ++i) {
      int32_t both;
      std::memcpy(&both, keys + 2 * (i * pairs + pair), sizeof both);
      sums[i] = reinterpret_cast<Int16>(_mm512_dpwssd_epi32(reinterpret_cast<__m512i>(sums[i]),
                                                            queries, _mm512_set1_epi32(both)));
    }
  } while (++pair < pairs);
  for (size_t i = 0; i < Keys; ++i)
    _mm512_storeu_si512(dots + i * kPanelQueries, reinterpret_cast<__m512i>(sums[i]));
}

// Each step of a sum waits for the one before, so it takes eight sums to keep the multiplier busy.
ECORE_TARGET_AVX512 inline void multiply(const int16_t* keys, size_t count, const PanelRow* panel,
                                         size_t pairs, int32_t* dots) {
  size_t first = 0;
  for (; first + 8 <= count; first += 8)
    multiply_keys<8>(keys + 2 * first * pairs, panel, pairs, dots + first * kPanelQueries);
  if (first < count)
    multiply_keys<kProductKeys>(keys + 2 * first * pairs, panel, pairs,
                                dots + first * kPanelQueries);
}

ECORE_TARGET_AVX512 ECORE_INLINE __m512i sign_table(const uint8_t* entries) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(entries)));
}

// Adds the entries that some rows pick to each sheet's totals: in the first, its pairs of bytes as
// they are, and in the second, their high bytes.
template <size_t Rows, size_t Sheets>
ECORE_TARGET_AVX512 ECORE_INLINE void add_sign_rows(const SignSheet* sheets, const SignSheet* next,
                                                    const uint8_t* tables, size_t first,
                                                    __m512i (&totals)[Sheets][2]) {
  const __m512i low_half = _mm512_set1_epi8(15);
  __m512i bytes[Sheets] = {};
  for (size_t step = 0; step < Rows; ++step) {
    const size_t row = first + step;
    const __m512i low = sign_table(tables + 2 * kCells * row);
    const __m512i high = sign_table(tables + 2 * kCells * row + kCells);
    for (size_t i = 0; i < Sheets; ++i) {
      prefetch(next[i].row(row));
      const __m512i signs = _mm512_loadu_si512(sheets[i].row(row));
      const __m512i both =
          _mm512_add_epi8(_mm512_shuffle_epi8(low, signs & low_half),
                          _mm512_shuffle_epi8(high, _mm512_srli_epi16(signs, 4) & low_half));
      bytes[i] = _mm512_add_epi8(bytes[i], both);
    }
  }
  for (size_t i = 0; i < Sheets; ++i) {
    totals[i][0] = _mm512_add_epi16(totals[i][0], bytes[i]);
    totals[i][1] = _mm512_add_epi16(totals[i][1], _mm512_srli_epi16(bytes[i], 8));
  }
}

// Estimates the first few of `count` sheets, and prefetches as many of those that follow.
template <size_t Sheets>
ECORE_TARGET_AVX512 ECORE_INLINE void estimate_sheets(uint8_t* const* given, size_t count,
                                                      const SignLookup& lookup, float limit,
                                                      float* estimates, uint64_t* near) {
  SignSheet sheets[Sheets], next[Sheets];
  for (size_t i = 0; i < Sheets; ++i) {
    sheets[i] = {given[i]};
    next[i] = {given[std::min(Sheets + i, count - 1)]};
  }
  __m512i totals[Sheets][2] = {};
  size_t row = 0;
  for (; row + kSignRowsInByte <= lookup.rows; row += kSignRowsInByte)
    add_sign_rows<kSignRowsInByte>(sheets, next, lookup.tables, row, totals);
  // The number of rows is even.
  if (row < lookup.rows) add_sign_rows<2>(sheets, next, lookup.tables, row, totals);
#pragma GCC unroll 2
  for (size_t i = 0; i < Sheets; ++i) {
    // This leaves the low bytes' sums, and so all the sums are in the keys' order.
    totals[i][0] = _mm512_sub_epi16(totals[i][0], _mm512_slli_epi16(totals[i][1], 8));
    uint64_t marked = 0;
    for (size_t key = 0; key < kSheetKeys; key += 16) {
      prefetch(next[i].bases() + key);
      prefetch(next[i].slopes() + key);
      const __m512i many = totals[i][key / 32];
      const __m256i sums =
          key % 32 ? _mm512_extracti64x4_epi64(many, 1) : _mm512_castsi512_si256(many);
      const __m512 along =
          _mm512_cvtepi32_ps(_mm512_cvtepu16_epi32(sums)) * lookup.unit + lookup.shift;
      const __m512 estimate = (_mm512_loadu_ps(sheets[i].bases() + key) + lookup.squared) -
                              _mm512_loadu_ps(sheets[i].slopes() + key) * along;
      _mm512_storeu_ps(estimates + i * kSheetKeys + key, estimate);
      marked |= uint64_t{_mm512_cmp_ps_mask(estimate, _mm512_set1_ps(limit), _CMP_NGT_UQ)} << key;
    }
    near[i] = marked;
  }
}

// Two sheets at a time, which share the reading of the tables.
ECORE_TARGET_AVX512 inline void estimate(uint8_t* const* sheets, size_t count,
                                         const SignLookup& given, float limit, float* estimates,
                                         uint64_t* near) {
  const SignLookup lookup = given;
  size_t i = 0;
  for (; i + 2 <= count; i += 2)
    estimate_sheets<2>(sheets + i, count - i, lookup, limit, estimates + i * kSheetKeys, near + i);
  if (i < count)
    estimate_sheets<1>(sheets + i, 1, lookup, limit, estimates + i * kSheetKeys, near + i);
}

template <size_t Vectors>
ECORE_TARGET_AVX512 ECORE_INLINE void combine_columns(const double* weights, size_t pitch,
                                                      const double* matrix, size_t rows,
                                                      size_t columns, double* out) {
  __m512d sums[kCombinedAtOnce][Vectors];
  for (size_t key = 0; key < kCombinedAtOnce; ++key) {
    for (size_t i = 0; i < Vectors; ++i)
      sums[key][i] = _mm512_loadu_pd(out + key * columns + 8 * i);
  }
  size_t row = 0;
  do {
    for (size_t i = 0; i < Vectors; ++i) {
      __m512d entries = _mm512_loadu_pd(matrix + row * columns + 8 * i);
#ifndef EMULATE_AVX512          // An emulated vector fits no register.
      asm("" : "+v"(entries));  // Or GCC loads it for each key.
#endif
      for (size_t key = 0; key < kCombinedAtOnce; ++key) {
        sums[key][i] =
            _mm512_fmadd_pd(entries, _mm512_set1_pd(weights[key * pitch + row]), sums[key][i]);
      }
    }
  } while (++row < rows);
  for (size_t key = 0; key < kCombinedAtOnce; ++key) {
    for (size_t i = 0; i < Vectors; ++i)
      _mm512_storeu_pd(out + key * columns + 8 * i, sums[key][i]);
  }
}

ECORE_TARGET_AVX512 inline void combine_several(const double* weights, size_t pitch,
                                                const double* matrix, size_t rows, size_t columns,
                                                double* out) {
  size_t first = 0;
  for (; first + 32 <= columns; first += 32)
    combine_columns<4>(weights, pitch, matrix + first, rows, columns, out + first);
  if (first < columns)
    combine_columns<2>(weights, pitch, matrix + first, rows, columns, out + first);
}

inline constexpr Kernels kKernels{estimate,        avx2::tabulate,       add_stage,
                                  avx2::select,    avx2::list,           avx2::place_span,
                                  add_span,        avx2::rough_distance, avx2::combine,
                                  combine_several, avx2::round_finely,   multiply,
                                  avx2::screen};

}  // namespace ecore::knn::kdtree::avx512

#pragma GCC diagnostic pop

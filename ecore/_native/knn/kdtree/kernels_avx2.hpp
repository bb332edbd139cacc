// The kernels for AVX2. A vector is one row: 2 axes of 32 keys.
//
// A row costs two byte shuffles, each of which looks up one axis in its table.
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

// The edges of 8 cells, in the order that packing two such vectors to 16 bits puts right.
template <float (*Edge)(size_t), size_t First>
ECORE_TARGET_AVX2 ECORE_INLINE __m256 edges() {
  return _mm256_setr_ps(Edge(First), Edge(First + 1), Edge(First + 2), Edge(First + 3),
                        Edge(First + 8), Edge(First + 9), Edge(First + 10), Edge(First + 11));
}

// Negative inside a cell.
template <size_t First>
ECORE_TARGET_AVX2 ECORE_INLINE __m256i gaps_to_cells(__m256 offset, __m256 step) {
  return _mm256_cvttps_epi32(
      _mm256_max_ps(_mm256_fmsub_ps(edges<low_edge, First>(), step, offset),
                    _mm256_fnmadd_ps(edges<high_edge, First>(), step, offset)));
}

ECORE_TARGET_AVX2 ECORE_INLINE __m256i squared_gaps(const StageQuery& query, size_t axis) {
  const __m256 offset = _mm256_set1_ps(query.offset[axis]), step = _mm256_set1_ps(query.step[axis]);
  __m256i gaps = _mm256_packs_epi32(gaps_to_cells<0>(offset, step), gaps_to_cells<4>(offset, step));
  gaps = _mm256_max_epi16(gaps, _mm256_setzero_si256());
  return _mm256_mulhi_epi16(gaps, gaps);
}

ECORE_TARGET_AVX2 inline void tabulate(const StageQuery& query, size_t rows, GapTables& tables) {
  for (size_t axis = 0; axis < rows * kRowAxes; axis += 2) {
    const __m256i both =
        _mm256_packus_epi16(squared_gaps(query, axis), squared_gaps(query, axis + 1));
    store(tables.gaps[axis], _mm256_permute4x64_epi64(both, 0x88));
    store(tables.gaps[axis + 1], _mm256_permute4x64_epi64(both, 0xDD));
  }
}

ECORE_TARGET_AVX2 ECORE_INLINE KeySet within(__m256i sums, __m256i limits) {
  return static_cast<KeySet>(
      _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_min_epu8(sums, limits), sums)));
}

// Adds a block's totals over the even and the odd axes to its keys' sums, and counts the near.
template <bool Finer>
ECORE_TARGET_AVX2 ECORE_INLINE size_t add_totals(const Stage& stage, size_t block, __m256i even,
                                                 __m256i odd, __m256i limits) {
  __m256i total = _mm256_adds_epu8(even, odd);
  if (Finer) {
    // The instruction rounds the mean up, which is undone where the total is odd.
    total = _mm256_sub_epi8(_mm256_avg_epu8(even, odd),
                            _mm256_and_si256(_mm256_xor_si256(even, odd), _mm256_set1_epi8(1)));
    total = _mm256_srl_epi16(total, _mm_cvtsi32_si128(static_cast<int>(stage.fineness - 1)));
    total =
        _mm256_and_si256(total, _mm256_set1_epi8(static_cast<char>(255 >> (stage.fineness - 1))));
  }
  const __m256i sums = _mm256_adds_epu8(total, load(stage.before + block * kBlockKeys));
  store(stage.sums + block * kBlockKeys, sums);
  return count_bits(stage.near[block] = within(sums, limits));
}

// Gathered after the loop, where bit arithmetic would wait for every block and clog the scheduler.
ECORE_TARGET_AVX2 ECORE_INLINE BlockSet blocks_with_near_keys(const Stage& stage) {
  BlockSet empty = 0;
  for (size_t first = 0; first < kMaxLeafBlocks; first += 8) {
    const __m256i none = _mm256_cmpeq_epi32(load(stage.near + first), _mm256_setzero_si256());
    empty |= static_cast<BlockSet>(_mm256_movemask_ps(_mm256_castsi256_ps(none))) << first;
  }
  return stage.blocks.set & ~empty;
}

// Takes the codes in the bytes' low halves.
ECORE_TARGET_AVX2 ECORE_INLINE __m256i look_up(const GapTables& tables, size_t axis,
                                               __m256i codes) {
  return _mm256_shuffle_epi8(load(tables.gaps[axis]),
                             _mm256_and_si256(codes, _mm256_set1_epi8(15)));
}

template <bool Finer>
ECORE_TARGET_AVX2 ECORE_INLINE Survivors add_rows(Stage stage, unsigned rows,
                                                  const GapTables& tables, uint8_t limit,
                                                  ReadAhead& given) {
  stage.blocks.rows = rows;
  const __m256i limits = _mm256_set1_epi8(static_cast<char>(limit));
  ReadAhead ahead = given;
  size_t keys = 0;
  for (BlockSet left = stage.blocks.set; left; left &= left - 1) {
    ahead.fetch_one();
    const size_t block = lowest_bit(left);
    const uint8_t* bytes = stage.blocks.codes(block);
    __m256i codes = load(bytes);
    __m256i even = look_up(tables, 0, codes);
    __m256i odd = look_up(tables, 1, _mm256_srli_epi16(codes, 4));
    for (size_t row = 1; row < rows; ++row) {
      codes = load(bytes + row * kRowBytes);
      asm("" : "+x"(codes));  // Or GCC loads it twice.
      even = _mm256_adds_epu8(even, look_up(tables, 2 * row, codes));
      odd = _mm256_adds_epu8(odd, look_up(tables, 2 * row + 1, _mm256_srli_epi16(codes, 4)));
    }
    keys += add_totals<Finer>(stage, block, even, odd, limits);
  }
  given = ahead;
  return {blocks_with_near_keys(stage), keys};
}

ECORE_TARGET_AVX2 inline Survivors add_stage(const Stage& stage, const GapTables& tables,
                                             uint8_t limit, ReadAhead& ahead) {
  // The usual number of rows is a constant, so that their loop is unrolled.
  if (stage.blocks.rows == kStageRows) {
    return stage.fineness ? add_rows<true>(stage, kStageRows, tables, limit, ahead)
                          : add_rows<false>(stage, kStageRows, tables, limit, ahead);
  }
  return stage.fineness ? add_rows<true>(stage, stage.blocks.rows, tables, limit, ahead)
                        : add_rows<false>(stage, stage.blocks.rows, tables, limit, ahead);
}

ECORE_TARGET_AVX2 inline size_t select(const uint8_t* sums, BlockSet blocks, uint8_t limit,
                                       KeySet* keys) {
  const __m256i limits = _mm256_set1_epi8(static_cast<char>(limit));
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest_bit(blocks);
    count += count_bits(keys[block] = within(load(sums + block * kBlockKeys), limits));
  }
  return count;
}

ECORE_TARGET_AVX2 inline size_t list(const KeySet* keys, BlockSet blocks, Candidate* candidates) {
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest_bit(blocks);
    KeySet left = keys[block];
    Candidate* next = candidates + count;
    count += count_bits(left);
    // Four at a time, since most blocks have no more, and so the branch is predictable.
    while (left) {
      for (size_t i = 0; i < 4; ++i, left &= left - 1) {
        *next++ = {0, static_cast<uint32_t>(block * kBlockKeys) + _tzcnt_u32(left)};
      }
    }
  }
  return count;
}

ECORE_TARGET_AVX2 ECORE_INLINE float sum8(__m256 x) {
  return sum4(_mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1)));
}

// The portable code, compiled with AVX2's shorter forms.
ECORE_TARGET_AVX2 inline float place_span(const float* point, const StageGrid* grid, size_t axes,
                                          float factor, SpanQuery& query) {
  return portable::place_span(point, grid, axes, factor, query);
}

ECORE_TARGET_AVX2 ECORE_INLINE __m256i squared_offsets(const uint8_t* codes, const SpanQuery& query,
                                                       size_t first) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + first));
  const __m256i raised = _mm256_slli_epi16(_mm256_cvtepu8_epi16(bytes), 8);
  const __m256i offsets = _mm256_sub_epi16(_mm256_mulhi_epu16(raised, load(query.weight + first)),
                                           load(query.place + first));
  return _mm256_madd_epi16(offsets, offsets);
}

ECORE_TARGET_AVX2 ECORE_INLINE size_t add_axes(Span span, size_t axes, const SpanQuery& query,
                                               Candidate* candidates, size_t count, float limit) {
  const float squared_unit = query.squared_unit;
  size_t kept = 0;
  for (size_t i = 0; i < count; ++i) {
    Candidate candidate = candidates[i];
    const uint8_t* codes = span.codes(candidate.key);
    const uint8_t* later = span.codes(candidates[std::min(i + kCandidatesAhead, count - 1)].key);
    __m256i sums = _mm256_setzero_si256();
    size_t first = 0;
    for (; first + kCacheLine <= axes; first += kCacheLine) {
      prefetch_far(later + first);
      for (size_t at = first; at < first + kCacheLine; at += 16)
        sums = _mm256_add_epi32(sums, squared_offsets(codes, query, at));
    }
    if (first < axes) prefetch_far(later + first);
    for (; first < axes; first += 16)
      sums = _mm256_add_epi32(sums, squared_offsets(codes, query, first));
    candidate.sum += sum8(_mm256_cvtepi32_ps(sums)) * squared_unit;
    candidates[kept] = candidate;
    kept += candidate.sum <= limit;
  }
  return kept;
}

ECORE_TARGET_AVX2 inline size_t add_span(const Span& span, const SpanQuery& query,
                                         Candidate* candidates, size_t count, float limit) {
  // The usual length is a constant, so that its loop is unrolled.
  if (span.axes == kCacheLine) return add_axes(span, kCacheLine, query, candidates, count, limit);
  return add_axes(span, span.axes, query, candidates, count, limit);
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
  return sum8(_mm256_add_ps(_mm256_add_ps(sums[0], sums[1]), _mm256_add_ps(sums[2], sums[3])));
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

ECORE_TARGET_AVX2 inline void combine_several(const double* weights, size_t pitch,
                                              const double* matrix, size_t rows, size_t columns,
                                              double* out) {
  for (size_t first = 0; first < columns; first += 16) {
    __m256d sums[kCombinedAtOnce][4];
    for (size_t key = 0; key < kCombinedAtOnce; ++key) {
      for (size_t i = 0; i < 4; ++i)
        sums[key][i] = _mm256_loadu_pd(out + key * columns + first + 4 * i);
    }
    size_t row = 0;
    do {
      for (size_t i = 0; i < 4; ++i) {
        __m256d entries = _mm256_loadu_pd(matrix + row * columns + first + 4 * i);
        asm("" : "+x"(entries));  // Or GCC loads it for each key.
        for (size_t key = 0; key < kCombinedAtOnce; ++key) {
          sums[key][i] =
              _mm256_fmadd_pd(entries, _mm256_set1_pd(weights[key * pitch + row]), sums[key][i]);
        }
      }
    } while (++row < rows);
    for (size_t key = 0; key < kCombinedAtOnce; ++key) {
      for (size_t i = 0; i < 4; ++i)
        _mm256_storeu_pd(out + key * columns + first + 4 * i, sums[key][i]);
    }
  }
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

ECORE_TARGET_AVX2 inline size_t screen(const Rounded* keys, const int32_t* dots, size_t count,
                                       const Panel& given, const Lanes& limit, uint8_t* near) {
  const Panel panel = given;
  const __m256 limits[] = {_mm256_load_ps(limit.values), _mm256_load_ps(limit.values + 8)};
  size_t kept = 0;
  for (size_t i = 0; i < count; ++i, dots += kPanelQueries) {
    uint32_t lanes = 0;
    for (size_t first = 0; first < kPanelQueries; first += 8) {
      const __m256 steps = _mm256_load_ps(panel.twice_step.values + first) * keys[i].step;
      const __m256 lows = _mm256_load_ps(panel.low.values + first) + keys[i].low;
      const __m256 lower = lows - _mm256_cvtepi32_ps(load(dots + first)) * steps;
      lanes |= _mm256_movemask_ps(_mm256_cmp_ps(lower, limits[first / 8], _CMP_LE_OQ)) << first;
    }
    if (lanes & panel.used) near[kept++] = static_cast<uint8_t>(i);
  }
  return kept;
}

ECORE_TARGET_AVX2 ECORE_INLINE __m256i sign_table(const uint8_t* entries) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(entries)));
}

ECORE_TARGET_AVX2 inline uint64_t estimate(SignSheet sheet, SignSheet next, const SignLookup& given,
                                           float limit, float* estimates) {
  const SignLookup lookup = given;
  const __m256i low_half = _mm256_set1_epi8(15), low_byte = _mm256_set1_epi16(255);
  __m256i totals[4] = {};  // In the keys' order.
  for (size_t first = 0; first < lookup.rows; first += kSignRowsInByte) {
    __m256i bytes[2] = {};
    for (size_t step = 0; step < kSignRowsInByte; ++step) {
      const size_t row = first + step;
      if (step == 2 && row == lookup.rows) break;  // The number of rows is even.
      prefetch(next.row(row));
      const __m256i low = sign_table(lookup.tables + 2 * kCells * row);
      const __m256i high = sign_table(lookup.tables + 2 * kCells * row + kCells);
      for (size_t i = 0; i < 2; ++i) {
        const __m256i signs = load(sheet.row(row) + 32 * i);
        const __m256i both =
            _mm256_add_epi8(_mm256_shuffle_epi8(low, signs & low_half),
                            _mm256_shuffle_epi8(high, _mm256_srli_epi16(signs, 4) & low_half));
        bytes[i] = _mm256_add_epi8(bytes[i], both);
      }
    }
    for (size_t i = 0; i < 2; ++i) {
      totals[i] = _mm256_add_epi16(totals[i], bytes[i] & low_byte);
      totals[2 + i] = _mm256_add_epi16(totals[2 + i], _mm256_srli_epi16(bytes[i], 8));
    }
  }
  uint64_t far = 0;
  for (size_t key = 0; key < kSheetKeys; key += 8) {
    prefetch(next.bases() + 2 * key);
    const __m256i sixteen = totals[key / 16];
    const __m128i sums =
        key % 16 ? _mm256_extracti128_si256(sixteen, 1) : _mm256_castsi256_si128(sixteen);
    const __m256 along =
        _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(sums)) * lookup.unit + lookup.shift;
    const __m256 estimate = (_mm256_loadu_ps(sheet.bases() + key) + lookup.squared) -
                            _mm256_loadu_ps(sheet.slopes() + key) * along;
    _mm256_storeu_ps(estimates + key, estimate);
    const int above =
        _mm256_movemask_ps(_mm256_cmp_ps(estimate, _mm256_set1_ps(limit), _CMP_GT_OQ));
    far |= static_cast<uint64_t>(above) << key;
  }
  return ~far;
}

inline constexpr Kernels kKernels{portable::sheet_by_sheet<estimate>,
                                  tabulate,
                                  add_stage,
                                  select,
                                  list,
                                  place_span,
                                  add_span,
                                  rough_distance,
                                  combine,
                                  combine_several,
                                  round_finely,
                                  multiply,
                                  screen};

}  // namespace ecore::knn::kdtree::avx2

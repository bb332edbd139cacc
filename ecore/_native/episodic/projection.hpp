// A dense random projection by a matrix of +-1/sqrt(dim).
//
// Layout: one bit per weight, set for +1. Byte [g][i] holds input i's signs for outputs 8g to
// 8g + 7, lowest bit first. The matrix of an Atari frame takes 56 kB, and so stays in cache.
//
// Invariant: the result's bits depend on the input's values alone. Bytes are summed as integers,
// which is exact in any order. Floats are summed in float64 in one fixed order, and a product with
// +-1 is exact, fused or not. So a frame also gives the same key as uint8 and as float.
//
// Complexity: O(inputs * dim) per row.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/paged_array.hpp"
#include "base/runtime.hpp"

#if defined(ECORE_X86)
#include <immintrin.h>
#endif

namespace ecore::episodic {
namespace projection {

constexpr size_t kGroup = 8;  // Outputs per byte of signs.
using Sums = std::array<double, kGroup>;

// Adds to sums[j] the inputs whose sign bit j is set.
inline void add_selected(const uint8_t* inputs, const uint8_t* signs, size_t count, Sums& sums) {
  constexpr size_t kRun = 256;  // So many bytes cannot overflow 16 bits.
  for (size_t start = 0; start < count; start += kRun) {
    const size_t end = std::min(count, start + kRun);
    for (size_t j = 0; j < kGroup; ++j) {
      const uint8_t bit = uint8_t(1 << j);
      uint16_t sum = 0;
      for (size_t i = start; i < end; ++i) sum += uint8_t(inputs[i] & -((signs[i] & bit) != 0));
      sums[j] += sum;
    }
  }
}

#if defined(ECORE_X86)
ECORE_TARGET_AVX2 inline void add_selected_avx2(const uint8_t* inputs, const uint8_t* signs,
                                                size_t count, Sums& sums) {
  constexpr size_t kRun = 64 * 32;  // 64 pairs of bytes cannot overflow a signed 16-bit lane.
  const size_t whole = count / 32 * 32;
  const __m256i low_bits = _mm256_set1_epi8(1);
  for (size_t start = 0; start < whole; start += kRun) {
    const size_t end = std::min(whole, start + kRun);
    __m256i lanes[kGroup] = {};
    for (size_t i = start; i < end; i += 32) {
      const __m256i x = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(inputs + i));
      const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(signs + i));
#pragma GCC unroll 8
      for (int j = 0; j < int(kGroup); ++j) {
        const __m256i selected = _mm256_and_si256(_mm256_srli_epi16(bits, j), low_bits);
        lanes[j] = _mm256_add_epi16(lanes[j], _mm256_maddubs_epi16(x, selected));
      }
    }
#pragma GCC unroll 8
    for (size_t j = 0; j < kGroup; ++j) {
      const __m256i eight = _mm256_madd_epi16(lanes[j], _mm256_set1_epi16(1));
      const __m128i four =
          _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
      const __m128i two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
      sums[j] += _mm_cvtsi128_si32(two) + _mm_extract_epi32(two, 1);
    }
  }
  add_selected(inputs + whole, signs + whole, count - whole, sums);
}
#endif

inline double total(const uint8_t* inputs, size_t count) {
  constexpr size_t kRun = 256;
  uint64_t sum = 0;
  for (size_t start = 0; start < count; start += kRun) {
    uint16_t part = 0;
    for (size_t i = start; i < std::min(count, start + kRun); ++i) part += inputs[i];
    sum += part;
  }
  return double(sum);
}

// Row b holds the eight signs of byte b, as +-1.
inline const std::array<Sums, 256>& sign_rows() {
  alignas(kCacheLine) static constexpr auto rows = [] {
    std::array<Sums, 256> table{};
    for (size_t byte = 0; byte < 256; ++byte)
      for (size_t j = 0; j < kGroup; ++j) table[byte][j] = byte >> j & 1 ? 1.0 : -1.0;
    return table;
  }();
  return rows;
}

template <size_t kLanes>
struct Doubles {
  typedef double Vector __attribute__((vector_size(kLanes * sizeof(double))));
};

// Writes the signed sums of kRows rows for kGroups groups of outputs, all held in registers. Each
// sum takes its inputs in order, so the shape of a tile does not change its bits.
template <size_t kLanes, size_t kRows, size_t kGroups, class Real>
ECORE_INLINE void sum_tile(const Real* rows, size_t inputs, const uint8_t* const* groups,
                           Sums (&out)[kRows][kGroups]) {
  using Vector = typename Doubles<kLanes>::Vector;
  constexpr size_t kParts = kGroup / kLanes, kRun = 256;
  const Sums* const table = sign_rows().data();
  Vector sums[kRows][kGroups * kParts] = {};
  for (size_t start = 0; start < inputs; start += kRun) {
    const size_t length = std::min(kRun, inputs - start);
    double wide[kRows][kRun];
    for (size_t r = 0; r < kRows; ++r) std::copy_n(rows + r * inputs + start, length, wide[r]);
    for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
      for (size_t v = 0; v < kGroups * kParts; ++v) {
        Vector signs;
        std::memcpy(&signs, &table[groups[v / kParts][start + i]][v % kParts * kLanes],
                    sizeof(signs));
#pragma GCC unroll 8
        for (size_t r = 0; r < kRows; ++r) sums[r][v] += signs * wide[r][i];
      }
    }
  }
  for (size_t r = 0; r < kRows; ++r) {
    for (size_t j = 0; j < kGroups * kGroup; ++j) {
      out[r][j / kGroup][j % kGroup] = sums[r][j / kLanes][j % kLanes];
    }
  }
}

}  // namespace projection

// A view of a sign matrix of shape (ceil(dim / 8), inputs).
struct Projection {
  const uint8_t* signs;
  size_t inputs, dim;

  // Projects `count` rows, on the pool's threads if there are enough.
  template <class Input>
  void project_rows(const Input* rows, size_t count, float* out) const {
    const size_t per_task = round_up(rows_costing(kWeightsPerTask), kTileRows);
    parallel_for((count + per_task - 1) / per_task, [&](size_t task) {
      const size_t first = task * per_task;
      project(rows + first * inputs, std::min(per_task, count - first), out + first * dim);
    });
  }

  // How many rows use about this many weights. At least one.
  size_t rows_costing(size_t weights) const { return 1 + weights / (inputs * dim); }

 private:
  static constexpr size_t kWeightsPerTask = 1 << 23;

  static constexpr size_t kTileRows = 4;

  size_t num_groups() const { return (dim + projection::kGroup - 1) / projection::kGroup; }

  // Scales one group's sums into a key. A group past the last writes nothing.
  void store(const projection::Sums& sums, size_t group, float* key) const {
    const double scale = 1 / std::sqrt(double(dim));
    const size_t first = group * projection::kGroup;
    for (size_t j = 0; j < sums.size() && first + j < dim; ++j) {
      key[first + j] = float(sums[j] * scale);
    }
  }

  void project(const uint8_t* rows, size_t count, float* out) const {
    auto* add = projection::add_selected;
#if defined(ECORE_X86)
    if (use_avx2()) add = projection::add_selected_avx2;
#endif
    for (; count > 0; --count, rows += inputs, out += dim) {
      const double total = projection::total(rows, inputs);
      for (size_t group = 0; group < num_groups(); ++group) {
        projection::Sums sums{};
        add(rows, signs + group * inputs, inputs, sums);
        for (double& sum : sums) sum = 2 * sum - total;
        store(sums, group, out);
      }
    }
  }

  template <class Real>
  void project(const Real* rows, size_t count, float* out) const {
#if defined(ECORE_X86)
    if (simd_level() == Simd::avx512) return project_avx512(rows, count, out);
    if (use_avx2()) return project_avx2(rows, count, out);
#endif
    project_tiles<2, 2, 1, 2>(rows, count, out);
  }

#if defined(ECORE_X86)
  template <class Real>
  ECORE_TARGET_AVX2 void project_avx2(const Real* rows, size_t count, float* out) const {
    project_tiles<4, kTileRows, 1, 4>(rows, count, out);
  }

  template <class Real>
  ECORE_TARGET_AVX512 void project_avx512(const Real* rows, size_t count, float* out) const {
    project_tiles<8, kTileRows, 4, 8>(rows, count, out);
  }
#endif

  // Tiles of kRows × kGroups, and then of 1 × kLoneGroups for the rows that are left.
  template <size_t kLanes, size_t kRows, size_t kGroups, size_t kLoneGroups, class Real>
  ECORE_INLINE void project_tiles(const Real* rows, size_t count, float* out) const {
    for (; count >= kRows; count -= kRows, rows += kRows * inputs, out += kRows * dim) {
      for (size_t first = 0; first < num_groups(); first += kGroups) {
        const uint8_t* groups[kGroups];
        for (size_t g = 0; g < kGroups; ++g) {
          groups[g] = signs + std::min(first + g, num_groups() - 1) * inputs;
        }
        projection::Sums sums[kRows][kGroups];
        projection::sum_tile<kLanes>(rows, inputs, groups, sums);
        for (size_t r = 0; r < kRows; ++r) {
          for (size_t g = 0; g < kGroups; ++g) store(sums[r][g], first + g, out + r * dim);
        }
      }
    }
    if constexpr (kRows > 1) project_tiles<kLanes, 1, kLoneGroups, 0>(rows, count, out);
  }
};

}  // namespace ecore::episodic

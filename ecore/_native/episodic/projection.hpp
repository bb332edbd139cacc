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
  static constexpr auto rows = [] {
    std::array<Sums, 256> table{};
    for (size_t byte = 0; byte < 256; ++byte)
      for (size_t j = 0; j < kGroup; ++j) table[byte][j] = byte >> j & 1 ? 1.0 : -1.0;
    return table;
  }();
  return rows;
}

}  // namespace projection

// A view of a sign matrix of shape (ceil(dim / 8), inputs).
struct Projection {
  const uint8_t* signs;
  size_t inputs, dim;

  void project(const uint8_t* row, float* out) const {
    auto* add = projection::add_selected;
#if defined(ECORE_X86)
    if (use_avx2()) add = projection::add_selected_avx2;
#endif
    const double total = projection::total(row, inputs);
    by_groups(out, [&](const uint8_t* group, projection::Sums& sums) {
      add(row, group, inputs, sums);
      for (double& sum : sums) sum = 2 * sum - total;
    });
  }

  template <class Real>
  void project(const Real* row, float* out) const {
    const auto& sign_rows = projection::sign_rows();
    by_groups(out, [&](const uint8_t* group, projection::Sums& sums) {
      projection::Sums local{};
      for (size_t i = 0; i < inputs; ++i)
        for (size_t j = 0; j < local.size(); ++j) local[j] += row[i] * sign_rows[group[i]][j];
      sums = local;
    });
  }

  // Projects `count` rows, on the pool's threads if there are enough.
  template <class Input>
  void project_rows(const Input* rows, size_t count, float* out) const {
    const size_t per_task = rows_costing(kWeightsPerTask);
    parallel_for((count + per_task - 1) / per_task, [&](size_t task) {
      for (size_t row = task * per_task; row < std::min(count, (task + 1) * per_task); ++row)
        project(rows + row * inputs, out + row * dim);
    });
  }

  // How many rows use about this many weights. At least one.
  size_t rows_costing(size_t weights) const { return 1 + weights / (inputs * dim); }

 private:
  static constexpr size_t kWeightsPerTask = 1 << 23;

  template <class SumGroup>
  void by_groups(float* out, SumGroup sum_group) const {
    const double scale = 1 / std::sqrt(double(dim));
    for (size_t first = 0; first < dim; first += projection::kGroup) {
      projection::Sums sums{};
      sum_group(signs + first / projection::kGroup * inputs, sums);
      for (size_t j = 0; j < std::min(sums.size(), dim - first); ++j)
        out[first + j] = float(sums[j] * scale);
    }
  }
};

}  // namespace ecore::episodic

// The kernels in plain C++. They define the results that the vector kernels are tested against.
#pragma once

#include <cstring>

#include "layout.hpp"
#include "runtime.hpp"

namespace ecore::kdtree::portable {

// Unlike lrint, this is vectorised everywhere. Needs |x| < 2^22.
ECORE_INLINE int32_t round_to_nearest(float x) {
  constexpr float kNoFraction = 0x1.8p23f;
  return static_cast<int32_t>((x + kNoFraction) - kNoFraction);
}

// Compilers vectorise neither float comparisons nor std::clamp under strict IEEE rules.
using Float4 = float __attribute__((vector_size(16)));

ECORE_INLINE Float4 load4(const float* from) {
  Float4 value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
ECORE_INLINE void store4(float* to, Float4 value) { std::memcpy(to, &value, sizeof value); }
ECORE_INLINE Float4 min4(Float4 a, Float4 b) { return a < b ? a : b; }
ECORE_INLINE Float4 max4(Float4 a, Float4 b) { return a > b ? a : b; }

inline void quantise(const float* point, const float* origin, float scale, float limit, size_t axes,
                     QueryCodes& codes) {
  const Float4 high = Float4{} + limit;
  float steps[QueryCodes::kAxes];
  for (size_t i = 0; i < axes; i += 4) {
    store4(steps + i, max4(min4((load4(point + i) - load4(origin + i)) * scale, high), -high));
  }
  int16_t misfits = 0;
  for (size_t i = 0; i < axes; ++i) {
    const auto code = static_cast<int16_t>(round_to_nearest(steps[i]));
    codes.wide[i] = code;
    codes.narrow[i] = static_cast<int8_t>(code);
    misfits |= code ^ static_cast<int8_t>(code);
  }
  codes.fits = misfits == 0;
}

inline BlockSet add_stage(const Stage& stage, BlockSet blocks, int32_t limit) {
  int16_t query[kStageAxes / 2][kRowBytes];
  for (size_t row = 0; row < stage.rows; ++row) {
    for (size_t i = 0; i < kRowBytes; i += 2)
      std::memcpy(&query[row][i], stage.wide() + 2 * row, 4);
  }
  BlockSet alive = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    const int8_t* codes = stage.block(block);
    uint32_t squares[kRowBytes] = {};
    for (size_t row = 0; row < stage.rows; ++row) {
      for (size_t i = 0; i < kRowBytes; ++i) {
        const auto difference = static_cast<int16_t>(codes[row * kRowBytes + i] - query[row][i]);
        squares[i] += static_cast<uint32_t>(difference * difference);
      }
    }
    int32_t sums[kBlockKeys];
    uint32_t near = 0;
    for (size_t key = 0; key < kBlockKeys; ++key) {
      const auto before = static_cast<uint32_t>(stage.before[block * kBlockKeys + key]);
      sums[key] = static_cast<int32_t>(before + squares[2 * key] + squares[2 * key + 1]);
      near |= sums[key] <= limit;
    }
    std::memcpy(stage.sums + block * kBlockKeys, sums, sizeof sums);
    alive |= near << block;
  }
  return alive;
}

inline size_t select(const int32_t* sums, BlockSet blocks, int32_t limit, KeySet* keys) {
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest(blocks);
    uint32_t set = 0;
    for (size_t key = 0; key < kBlockKeys; ++key) {
      const uint32_t near = sums[block * kBlockKeys + key] <= limit;
      set |= near << key;
      count += near;
    }
    keys[block] = static_cast<KeySet>(set);
  }
  return count;
}

inline void combine(const double* weights, const double* matrix, size_t rows, size_t columns,
                    double* out) {
  using Double2 = double __attribute__((vector_size(16)));
  for (size_t first = 0; first < columns; first += 16) {
    Double2 sums[8];
    std::memcpy(sums, out + first, sizeof sums);
    for (size_t row = 0; row < rows; ++row) {
      const double* entries = matrix + row * columns + first;
      for (size_t i = 0; i < 8; ++i) {
        sums[i] += Double2{entries[2 * i], entries[2 * i + 1]} * weights[row];
      }
    }
    std::memcpy(out + first, sums, sizeof sums);
  }
}

inline constexpr Kernels kKernels{quantise, add_stage, select, combine};

}  // namespace ecore::kdtree::portable

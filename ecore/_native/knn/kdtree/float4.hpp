// Four floats as one vector, which every CPU that we support has. Compilers do not vectorise float
// sums or comparisons by themselves under strict IEEE rules.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/runtime.hpp"

namespace ecore::knn::kdtree {

using Float4 = float __attribute__((vector_size(16)));
using Int4 = int32_t __attribute__((vector_size(16)));

ECORE_INLINE Float4 load4(const float* from) {
  Float4 value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

ECORE_INLINE void store4(float* to, Float4 value) { std::memcpy(to, &value, sizeof value); }

ECORE_INLINE Float4 min4(Float4 a, Float4 b) {
#ifdef ECORE_X86
  return __builtin_ia32_minps(a, b);
#else
  return a < b ? a : b;
#endif
}

ECORE_INLINE Float4 max4(Float4 a, Float4 b) {
#ifdef ECORE_X86
  return __builtin_ia32_maxps(a, b);
#else
  return a > b ? a : b;
#endif
}

ECORE_INLINE Float4 clamp4(Float4 x, float limit) {
  return max4(min4(x, Float4{} + limit), Float4{} - limit);
}

// To the nearest integers. Needs magnitudes below 2^22.
ECORE_INLINE Float4 round4(Float4 x) {
  constexpr float kNoFraction = 0x1.8p23f;
  return (x + kNoFraction) - kNoFraction;
}

ECORE_INLINE Int4 truncate4(Float4 x) { return __builtin_convertvector(x, Int4); }

ECORE_INLINE Float4 convert4(const int32_t* from) {
  Int4 value;
  std::memcpy(&value, from, sizeof value);
  return __builtin_convertvector(value, Float4);
}

// One bit for each lane of a comparison that holds.
ECORE_INLINE uint32_t bits4(Int4 holds) {
#ifdef ECORE_X86
  return static_cast<uint32_t>(__builtin_ia32_movmskps(reinterpret_cast<Float4>(holds)));
#else
  const Int4 bits = holds & Int4{1, 2, 4, 8};
  return static_cast<uint32_t>((bits[0] | bits[1]) | (bits[2] | bits[3]));
#endif
}

ECORE_INLINE Float4 sqrt4(Float4 x) {
  return Float4{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}

ECORE_INLINE void transpose4(Float4* x) {
  const Float4 ab_low = {x[0][0], x[1][0], x[0][1], x[1][1]};
  const Float4 cd_low = {x[2][0], x[3][0], x[2][1], x[3][1]};
  const Float4 ab_high = {x[0][2], x[1][2], x[0][3], x[1][3]};
  const Float4 cd_high = {x[2][2], x[3][2], x[2][3], x[3][3]};
  x[0] = Float4{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  x[1] = Float4{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  x[2] = Float4{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  x[3] = Float4{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

ECORE_INLINE float sum4(Float4 x) {
  const Float4 halves = x + Float4{x[2], x[3], x[0], x[1]};
  return halves[0] + halves[1];
}

inline float median(float a, float b, float c) {
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

ECORE_INLINE float largest4(Float4 x) { return std::max({x[0], x[1], x[2], x[3]}); }

}  // namespace ecore::knn::kdtree

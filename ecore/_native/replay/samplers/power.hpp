// x**a for a batch of positive x, as 2**(a * log2 x) from two polynomials.
//
// It uses only additions, multiplications and one division, four lanes at a time, so its bits are
// the same on every CPU and C library. The relative error is about 2e-16 * max(1, |a * log2 x|).
// Results are kept within [kLeastPower, kGreatestPower], so that 2**31 of them sum to a finite,
// positive number. x**1 is exact, and so are x**0 and 1**a.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/runtime.hpp"

namespace ecore::replay {

inline constexpr double kLeastPower = 0x1p-1000;
inline constexpr double kGreatestPower = 0x1p960;

namespace power_detail {

inline constexpr size_t kLanes = 4;
using Doubles = double __attribute__((vector_size(kLanes * 8)));
using Words = uint64_t __attribute__((vector_size(kLanes * 8)));

// Vectors go by reference, because passing them by value depends on the instruction set.
ECORE_INLINE void take_log2(Doubles& x) {
  constexpr uint64_t kRootHalf = 0x3fe6a09e667f3bcd, kOne = 0x3ff0000000000000;
  constexpr uint64_t kFraction = (uint64_t{1} << 52) - 1, kTwoToThe52 = 0x4330000000000000;
  x = x < DBL_MIN ? Doubles{} + DBL_MIN : x;
  // x = m * 2**e, with m in [sqrt(1/2), sqrt(2)).
  const Words bits = (Words)x + (kOne - kRootHalf);
  const Doubles e = (Doubles)(bits >> 52 | kTwoToThe52) - (0x1p52 + 1023);
  const Doubles m = (Doubles)((bits & kFraction) + kRootHalf);
  // ln m = 2 atanh s. The series is summed in pairs, to shorten the chain of dependent steps.
  const Doubles s = (m - 1) / (m + 1), z = s * s, z2 = z * z, z4 = z2 * z2;
  const Doubles low = (1 + z * (1.0 / 3)) + z2 * (1.0 / 5 + z * (1.0 / 7));
  const Doubles middle = (1.0 / 9 + z * (1.0 / 11)) + z2 * (1.0 / 13 + z * (1.0 / 15));
  const Doubles high = 1.0 / 17 + z * (1.0 / 19);
  x = e + s * (2 / M_LN2) * (low + z4 * (middle + z4 * high));
}

ECORE_INLINE void take_exp2(Doubles& y) {
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  y = y < -1000 ? Doubles{} - 1000 : y;
  y = y > 960 ? Doubles{} + 960 : y;
  const Doubles rounded = y + kRounder;
  const Doubles t = (y - (rounded - kRounder)) * M_LN2, t2 = t * t, t4 = t2 * t2;
  const Doubles low = (1 + t) + t2 * (1.0 / 2 + t * (1.0 / 6));
  const Doubles middle = (1.0 / 24 + t * (1.0 / 120)) + t2 * (1.0 / 720 + t * (1.0 / 5040));
  const Doubles high = (1.0 / 40320 + t * (1.0 / 362880)) +
                       t2 * (1.0 / 3628800 + t * (1.0 / 39916800) + t2 * (1.0 / 479001600));
  y = (Doubles)((Words)(low + t4 * (middle + t4 * high)) + ((Words)rounded << 52));
}

ECORE_INLINE void raise(const double* bases, double exponent, double* out, size_t count) {
  // Two short loops overlap their iterations better than one long one.
  Doubles x;
  const size_t whole = count - count % kLanes;
  for (size_t i = 0; i < whole; i += kLanes) {
    std::memcpy(&x, bases + i, sizeof x);
    take_log2(x);
    x *= exponent;
    std::memcpy(out + i, &x, sizeof x);
  }
  for (size_t i = 0; i < whole; i += kLanes) {
    std::memcpy(&x, out + i, sizeof x);
    take_exp2(x);
    std::memcpy(out + i, &x, sizeof x);
  }
  for (size_t i = whole; i < count; ++i) {
    x = Doubles{} + bases[i];
    take_log2(x);
    x *= exponent;
    take_exp2(x);
    out[i] = x[0];
  }
}

#ifdef ECORE_X86
ECORE_TARGET_AVX2 inline void raise_avx2(const double* bases, double exponent, double* out,
                                         size_t count) {
  raise(bases, exponent, out, count);
}
#endif

}  // namespace power_detail

// `out` may be `bases`.
inline void power(const double* bases, double exponent, double* out, size_t count) {
  if (exponent == 1) {
    for (size_t i = 0; i < count; ++i) out[i] = std::clamp(bases[i], kLeastPower, kGreatestPower);
    return;
  }
#ifdef ECORE_X86
  if (use_avx2()) return power_detail::raise_avx2(bases, exponent, out, count);
#endif
  power_detail::raise(bases, exponent, out, count);
}

inline double power(double base, double exponent) {
  power(&base, exponent, &base, 1);
  return base;
}

// The largest base whose power is not cut off at kGreatestPower.
inline double greatest_base(double exponent) {
  return exponent <= 1 ? kGreatestPower : power(kGreatestPower, 1 / exponent);
}

}  // namespace ecore::replay

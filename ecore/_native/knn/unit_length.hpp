// Scales a key to length 1, which is all that the cosine metric adds to a search.
//
// The squares are summed in float64, where no float32 overflows or underflows, in a fixed order
// and by one portable routine. So every machine and SIMD level gives the same bits.
// Invariants: scaling a result again leaves it as it is, so a key that is read back still matches
// its entry. Keys that differ by a power of two give the same result.
// Complexity: O(dim).
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ecore::knn {

inline double squared_length(const float* key, size_t dim) {
  double lanes[8] = {};
  size_t i = 0;
  for (; i + 8 <= dim; i += 8) {
    for (size_t lane = 0; lane < 8; ++lane) lanes[lane] += double{key[i + lane]} * key[i + lane];
  }
  for (size_t lane = 0; i + lane < dim; ++lane)
    lanes[lane] += double{key[i + lane]} * key[i + lane];
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
         ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

// Rounding to float32 leaves a length within 2^-24 of 1. A factor that close to a power of two,
// with as much again to spare, becomes that power, which rounds nothing.
inline double unit_factor(double squared_length) {
  const double factor = 1 / std::sqrt(squared_length);
  constexpr uint64_t kFraction = (uint64_t{1} << 52) - 1;
  uint64_t bits;
  std::memcpy(&bits, &factor, sizeof bits);
  bits = (bits + kFraction / 2) & ~kFraction;
  double power;
  std::memcpy(&power, &bits, sizeof power);
  return std::abs(factor - power) <= power * 0x1p-23 ? power : factor;
}

// The key must be finite, and `out` may be the key itself. For a zero vector, this writes nothing
// and returns false.
inline bool scale_to_unit_length(const float* key, size_t dim, float* out) {
  const double squared = squared_length(key, dim);
  if (!(squared > 0)) return false;
  // Embeddings often have length 1 already. unit_factor() would give them 1, after a square root.
  if (std::abs(squared - 1) <= 0x1p-23) {
    std::memmove(out, key, dim * sizeof(float));
    return true;
  }
  const double factor = unit_factor(squared);
  for (size_t i = 0; i < dim; ++i) out[i] = static_cast<float>(key[i] * factor);
  return true;
}

}  // namespace ecore::knn

// Picks the least few of many numbers without sorting them, by laying them out in 32 lanes.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "knn/kdtree/float4.hpp"

namespace ecore::knn::kdtree {

inline constexpr size_t kLanes = 32;

// One bit for each of kLanes values that is not above the limit.
ECORE_INLINE uint32_t lanes_within(const float* values, float limit) {
  uint32_t above = 0;
  for (size_t i = 0; i < kLanes; i += 4) above |= bits4(load4(values + i) > limit) << i;
  return ~above;
}

// A limit that admits at least k values, and seldom many more: the k-th least of the lanes' minima.
// It is infinite if k exceeds kLanes. `count` is a multiple of kLanes.
inline float at_least_k_within(const float* values, size_t count, size_t k) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  if (k > kLanes) return kInfinity;
  Float4 least[kLanes / 4];
  for (Float4& four : least) four = Float4{} + kInfinity;
  for (size_t first = 0; first < count; first += kLanes) {
    for (size_t i = 0; i < kLanes / 4; ++i)
      least[i] = min4(least[i], load4(values + first + 4 * i));
  }
  float lanes[kLanes];
  std::memcpy(lanes, least, sizeof lanes);
  Float4 limit = Float4{} - kInfinity;
  for (const Float4& four : least) {
    Int4 below{};
    for (const float other : lanes) below -= other < four;
    limit = max4(limit, below < static_cast<int32_t>(k) ? four : limit);
  }
  return largest4(limit);
}

}  // namespace ecore::knn::kdtree

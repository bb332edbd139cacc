// A panel: the queries that a product compares with each key at once, one in each vector lane.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "base/runtime.hpp"
#include "knn/kdtree/float4.hpp"

namespace ecore::knn::kdtree {

// A product takes this many queries and keys at a time: see product.hpp.
inline constexpr size_t kPanelQueries = 16;
inline constexpr size_t kProductKeys = 4;

// Two axes of each query in a panel.
struct alignas(kCacheLine) PanelRow {
  int16_t codes[kPanelQueries][2];
};

// A number for each query of a panel.
struct alignas(kCacheLine) Lanes {
  static Lanes filled(float value) {
    Lanes lanes;
    std::fill_n(lanes.values, kPanelQueries, value);
    return lanes;
  }

  Float4 four(size_t index) const { return load4(values + 4 * index); }

  // One bit for each lane that is at most the other's.
  uint32_t at_most(const Lanes& other) const {
    uint32_t set = 0;
    for (size_t i = 0; i < kPanelQueries / 4; ++i) set |= bits4(four(i) <= other.four(i)) << 4 * i;
    return set;
  }

  float values[kPanelQueries];
};

// A vector lies near centre + step * codes. Two vectors' squared distance, plus twice the dot
// product of their step * codes, is between the sum of their `low` and the sum of their `high`.
struct Rounded {
  float step, low, high;
};

// The same for a panel's queries. A lane without a query is infinitely far from every key.
struct Panel {
  // Bounds on four queries' squared distances to a key, from its dot products with the panel.
  Float4 lower(const Rounded& key, const int32_t* dots, size_t four) const {
    return (low.four(four) + key.low) - twice_dot(key, dots, four);
  }
  Float4 upper(const Rounded& key, const int32_t* dots, size_t four) const {
    return (high.four(four) + key.high) - twice_dot(key, dots, four);
  }
  Float4 twice_dot(const Rounded& key, const int32_t* dots, size_t four) const {
    return convert4(dots + 4 * four) * (twice_step.four(four) * key.step);
  }

  Lanes twice_step{}, low = Lanes::filled(std::numeric_limits<float>::infinity()), high = low;
  uint32_t used = 0;
};

}  // namespace ecore::knn::kdtree

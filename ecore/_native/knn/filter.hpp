// Which keys a search may return: those in some slots, and those within some distance.
//
// Layout: the mask is borrowed, one byte a slot. Slots beyond its end are not allowed.
// Invariant: `count` only steers the choice of a method, so a stale one cannot change a result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

namespace ecore::knn {

struct Filter {
  static constexpr double kNoCeiling = std::numeric_limits<double>::infinity();

  const uint8_t* mask = nullptr;  // Null allows every slot.
  size_t length = 0;              // Of the mask.
  size_t count = 0;               // Of the live keys that the mask allows.
  double ceiling = kNoCeiling;    // The greatest squared distance, inclusive.
  double exact_within = 0;        // A squared distance within which no native index may miss a key.

  // The greatest squared distance whose square root is at most this plain one.
  static double ceiling_for(double radius) {
    // Unless it underflows, the rounded square is at most two steps away from the answer.
    double ceiling = radius * radius;
    for (int step = 0; step < 2; ++step) ceiling = std::nextafter(ceiling, kNoCeiling);
    for (int step = 0; step < 4 && std::sqrt(ceiling) > radius; ++step) {
      ceiling = std::nextafter(ceiling, 0.0);
    }
    return ceiling;
  }

  bool allows(size_t slot) const { return !mask || (slot < length && mask[slot]); }

  // How many of a store's `size` keys it allows.
  size_t allowed_of(size_t size) const { return mask ? std::min(count, size) : size; }

  // The first allowed slot from `slot` on, or `end` if there is none before it.
  size_t next_allowed(size_t slot, size_t end) const {
    if (!mask) return std::min(slot, end);
    const size_t stop = std::min(end, length);
    for (uint64_t eight = 0; slot + 8 <= stop; slot += 8) {
      std::memcpy(&eight, mask + slot, 8);
      if (eight != 0) break;
    }
    while (slot < stop && !mask[slot]) ++slot;
    return slot < stop ? slot : end;
  }

  // Turns the results above the ceiling into padding.
  void trim(size_t results, double* distances, int64_t* slots) const {
    if (ceiling == kNoCeiling) return;
    for (size_t i = 0; i < results; ++i) {
      if (distances[i] <= ceiling) continue;
      distances[i] = kNoCeiling;
      slots[i] = -1;
    }
  }
};

}  // namespace ecore::knn

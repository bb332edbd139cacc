// Copies and compares the few bytes of one value, where a library call would cost more than that.
//
// Each size is covered by two pieces, which may overlap. The branches follow the sizes, which
// repeat from row to row, so the CPU predicts them.
#pragma once

#include <cstring>

#include "base/platform.hpp"

namespace ecore::replay {

template <size_t kPiece>
ECORE_INLINE void copy_both_ends(uint8_t* to, const uint8_t* from, size_t bytes) {
  std::memcpy(to, from, kPiece);
  std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
}

// The two places must not overlap.
ECORE_INLINE void copy_value(uint8_t* to, const uint8_t* from, size_t bytes) {
  if (bytes - 16 <= 16) return copy_both_ends<16>(to, from, bytes);
  if (bytes - 4 <= 4) return copy_both_ends<4>(to, from, bytes);
  if (bytes - 8 <= 8) return copy_both_ends<8>(to, from, bytes);
  if (bytes - 32 <= 32) return copy_both_ends<32>(to, from, bytes);
  if (bytes - 64 <= 32) {
    std::memcpy(to, from, 32);
    return copy_both_ends<32>(to + 32, from + 32, bytes - 32);
  }
  std::memcpy(to, from, bytes);
}

template <size_t kPiece>
ECORE_INLINE bool both_ends_equal(const uint8_t* a, const uint8_t* b, size_t bytes) {
  return std::memcmp(a, b, kPiece) == 0 &&
         std::memcmp(a + bytes - kPiece, b + bytes - kPiece, kPiece) == 0;
}

ECORE_INLINE bool values_equal(const uint8_t* a, const uint8_t* b, size_t bytes) {
  if (bytes - 8 <= 8) return both_ends_equal<8>(a, b, bytes);
  if (bytes - 16 <= 16) return both_ends_equal<16>(a, b, bytes);
  if (bytes - 4 <= 4) return both_ends_equal<4>(a, b, bytes);
  return std::memcmp(a, b, bytes) == 0;
}

}  // namespace ecore::replay

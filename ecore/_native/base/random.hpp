// An object's own random stream: xoshiro256++ (Blackman and Vigna).
//
// Layout: four 64-bit words, which are saved and loaded as they are.
// Invariant: they are not all zero. A loader must check that, or below() never returns.
#pragma once

#include <cstdint>

#include "base/platform.hpp"

namespace ecore {

struct Random {
  uint64_t state[4] = {1, 2, 3, 4};

  uint64_t next() {
    const uint64_t result = rotate(state[0] + state[3], 23) + state[0];
    const uint64_t shifted = state[1] << 17;
    state[2] ^= state[0];
    state[3] ^= state[1];
    state[1] ^= state[2];
    state[0] ^= state[3];
    state[2] ^= shifted;
    state[3] = rotate(state[3], 45);
    return result;
  }

  // Uniform in [0, 1).
  double uniform() { return static_cast<double>(static_cast<int64_t>(next() >> 11)) * 0x1p-53; }

  // Uniform in [0, n) with no bias, by Lemire's multiplication. Needs n > 0.
  uint64_t below(uint64_t n) {
    for (;;) {
      const Uint128 product = static_cast<Uint128>(next()) * n;
      const auto low = static_cast<uint64_t>(product);
      if (low >= n || low >= (0 - n) % n) return static_cast<uint64_t>(product >> 64);
    }
  }

 private:
  static uint64_t rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }
};

}  // namespace ecore

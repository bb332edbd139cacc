// A 64-bit hash that tells whether some bytes are the same. It is no defence against an attacker.
//
// Files hold these hashes, so the function never changes. Complexity: O(bytes).
#pragma once

#include "base/platform.hpp"

namespace ecore {

// Adds some bytes to a hash, which starts from 0. The result is never 0.
inline uint64_t hash_bytes(uint64_t hash, const uint8_t* data, size_t bytes) {
  const auto add = [&](uint64_t word) {
    const Uint128 product = static_cast<Uint128>(hash ^ word ^ bytes) * 0x9e3779b97f4a7c15;
    hash = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  };
  uint64_t word = 0;
  size_t done = 0;
  for (; done + sizeof word <= bytes; done += sizeof word) {
    std::memcpy(&word, data + done, sizeof word);
    add(word);
  }
  word = 0;
  if (done < bytes) std::memcpy(&word, data + done, bytes - done);
  add(word);
  return hash ? hash : 1;
}

}  // namespace ecore

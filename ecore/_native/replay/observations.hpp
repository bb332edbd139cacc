// Compares and hashes the observations of a batch's rows.
//
// Files hold these hashes, so the function never changes. Complexity: O(obs bytes) each.
#pragma once

#include <cstring>

#include "replay/steps.hpp"

namespace ecore::replay {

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

// The observations of a batch: one input for each leaf.
struct Observations {
  const Input* leaves;
  size_t count;

  uint64_t hash(size_t row) const {
    uint64_t hash = 0;
    for (size_t c = 0; c < count; ++c) hash = hash_bytes(hash, leaves[c].at(row), leaves[c].bytes);
    return hash;
  }

  bool equals(size_t row, const Observations& other, size_t other_row) const {
    for (size_t c = 0; c < count; ++c) {
      if (std::memcmp(leaves[c].at(row), other.leaves[c].at(other_row), leaves[c].bytes) != 0) {
        return false;
      }
    }
    return true;
  }
};

inline Observations obs_of(const Steps& steps) { return {steps.columns(), steps.obs_leaves()}; }

inline Observations next_obs_of(const Steps& steps) {
  return {steps.columns() + steps.obs_leaves(), steps.obs_leaves()};
}

inline Observations final_obs_of(const Steps& steps) {
  return {steps.inputs.data() + steps.first_final_obs, steps.obs_leaves()};
}

}  // namespace ecore::replay

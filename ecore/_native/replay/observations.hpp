// Compares and hashes the observations of a batch's rows.
//
// Files hold these hashes, so how they are made never changes. Complexity: O(obs bytes) each.
#pragma once

#include <cstring>

#include "base/hash_bytes.hpp"
#include "replay/steps.hpp"

namespace ecore::replay {

inline uint64_t hash_view(uint64_t hash, std::string_view value) {
  return hash_bytes(hash, reinterpret_cast<const uint8_t*>(value.data()), value.size());
}

// The observations of a batch: one input for each leaf.
struct Observations {
  const Input* leaves;
  size_t count;

  uint64_t hash(size_t row) const {
    uint64_t hash = 0;
    for (size_t c = 0; c < count; ++c) hash = hash_view(hash, leaves[c].view(row));
    return hash;
  }

  bool equals(size_t row, const Observations& other, size_t other_row) const {
    for (size_t c = 0; c < count; ++c) {
      if (leaves[c].view(row) != other.leaves[c].view(other_row)) return false;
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

// Finds the one nearest key for each of a batch of queries, in a small table of narrow keys, where
// comparing them all in float32 is faster than setting out to walk the tree.
//
// Layout: 16 queries at a time, one in each vector lane. A key's mark is its float32 squared
// distance with its slot in the low bits, so the least mark names the winner. The winner stands
// only if the runner-up is farther by more than all rounding could explain.
// Complexity: O(keys dim) for a query.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "distance.hpp"
#include "kernels.hpp"
#include "key_store.hpp"

namespace ecore::kdtree {

class Closest {
 public:
  static constexpr size_t kMostWidth = 32;

  static bool suits(const KeyStore& store) {
    return store.size() > 0 && store.extent() <= kMarkedSlot + 1 && store.dim() <= kMostWidth;
  }

  // Needs a store that it suits.
  explicit Closest(const KeyStore& store) : store_(store), slots_(store.extent()) {
    size_t count = 0;
    for (size_t slot = 0; slot < store.extent(); ++slot) {
      slots_[count] = static_cast<int32_t>(slot);
      count += store.live(slot);
    }
    // A repeated key ties with itself, which is safe.
    slots_.resize(count);
    slots_.resize(round_up(count, kProductKeys), slots_.back());
  }

  // Writes each query's squared distance and slot, or a slot of -1 if it is too close to call.
  void operator()(const float* queries, size_t count, double* distances, int64_t* slots) const {
    const size_t dim = store_.dim();
    const DistanceKernel distance = distance_kernel();
    alignas(kCacheLine) float panel[kMostWidth][kPanelQueries] = {};
    for (size_t first = 0; first < count; first += kPanelQueries) {
      const size_t lanes = std::min(count - first, kPanelQueries);
      for (size_t axis = 0; axis < dim; ++axis) {
        for (size_t i = 0; i < lanes; ++i) panel[axis][i] = queries[(first + i) * dim + axis];
      }
      Marks marks;
      kernels_.mark(store_.keys(), dim, slots_.data(), slots_.size(), panel[0], marks);
      for (size_t i = 0, row = first; i < lanes; ++i, ++row) {
        const int32_t slot = marks.least[i] & kMarkedSlot;
        distances[row] = distance(queries + row * dim, store_.key(slot), dim);
        slots[row] = surely_farther(marks.second[i], distances[row]) ? slot : -1;
      }
    }
  }

 private:
  // A float32 sum of 32 squares is off by under a relative 2^-18, apart from underflow.
  static bool surely_farther(int32_t mark, double distance) {
    const int32_t bits = mark & ~kMarkedSlot;
    float rough;
    std::memcpy(&rough, &bits, sizeof rough);
    return rough > distance * (1 + 0x1p-17) + 0x1p-120;
  }

  const KeyStore& store_;
  const Kernels& kernels_ = kernels();
  std::vector<int32_t> slots_;  // The live ones.
};

}  // namespace ecore::kdtree

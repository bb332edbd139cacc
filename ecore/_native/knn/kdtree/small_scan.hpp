// Searches a small table exactly, with no tree: it compares every key in float32, and then scores
// the little more than k that may be among the nearest.
//
// Nothing is kept between calls, so such a table's writes cost nothing and it takes no memory.
// Complexity: O(keys dim) for a query.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "knn/kdtree/kernels.hpp"
#include "knn/kdtree/lanes.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class SmallScan {
 public:
  // The most slots for which it beats a tree. Boxes prune narrow keys well, and wide ones must fit
  // the cache.
  static size_t most_slots(size_t dim) {
    if (dim > kMaxWidth) return 0;
    return dim < 16 ? 256 : std::clamp<size_t>((size_t{1} << 17) / dim, 128, kMaxSlots);
  }

  // Needs a store with no more slots in use than that.
  SmallScan(const KeyStore& store, size_t k, const Filter& filter)
      : store_(store), k_(k), filter_(filter) {}

  // Writes k results as Nearest::drain does, and returns the bytes read.
  size_t run(const float* query, double* distances, int64_t* slots) {
    const size_t dim = store_.dim(), extent = store_.extent(), padded = round_up(extent, kLanes);
    if (extent <= kMaxScoredAtOnce) {
      size_t count = 0;
      for (size_t slot = 0; slot < extent; ++slot) {
        if (store_.live(slot) && filter_.allows(slot)) near_[count++] = static_cast<uint16_t>(slot);
      }
      rank(query, count, distances, slots);
      return count * dim * sizeof(float);
    }
    kernels_.rough_distances(query, store_.keys(), dim, extent, rough_);
    std::fill(rough_ + extent, rough_ + padded, kInfinity);
    if (filter_.mask || store_.size() < extent) {
      for (size_t slot = 0; slot < extent; ++slot) {
        if (!store_.live(slot) || !filter_.allows(slot)) rough_[slot] = kInfinity;
      }
    }
    size_t count = 0;
    const float first_limit =
        widened(std::min<double>(at_least_k_within(rough_, padded, k_), filter_.ceiling));
    for (size_t first = 0; first < padded; first += kLanes) {
      uint32_t near = lanes_within(rough_ + first, first_limit);
      for (; near; near &= near - 1)
        near_[count++] = static_cast<uint16_t>(first + lowest_bit(near));
    }
    if (count > 2 * k_ + 8) count = keep_nearest(count);
    rank(query, count, distances, slots);
    return (extent + count) * dim * sizeof(float);
  }

 private:
  static constexpr size_t kMaxSlots = 2016;
  static constexpr size_t kMaxWidth = 2048;  // Coordinates of 1e17 cannot overflow a float32 sum.
  static constexpr size_t kMaxScoredAtOnce = 16;
  static constexpr size_t kMaxRankedByCounting = 48;
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  // A key whose rough distance is above the result is truly farther than one at this rough or true
  // distance. The result is finite, even for NaN, so it admits no empty slot.
  float widened(double distance) const {
    const double error = static_cast<double>(store_.dim() + 16) * 0x1p-22;
    const double largest = std::numeric_limits<float>::max();
    return static_cast<float>(std::min(largest, distance * (1 + error) + 0x1p-110));
  }

  size_t keep_nearest(size_t count) {
    std::nth_element(near_, near_ + k_ - 1, near_ + count,
                     [&](uint16_t a, uint16_t b) { return rough_[a] < rough_[b]; });
    const float limit = widened(rough_[near_[k_ - 1]]);
    uint16_t* const end =
        std::remove_if(near_, near_ + count, [&](uint16_t slot) { return rough_[slot] > limit; });
    std::sort(near_, end);
    return static_cast<size_t>(end - near_);
  }

  void rank(const float* query, size_t count, double* distances, int64_t* slots) const {
    const auto score = [&](size_t i) {
      return distance_(query, store_.key(near_[i]), store_.dim());
    };
    if (count > kMaxRankedByCounting) {
      Nearest nearest(k_);
      for (size_t i = 0; i < count; ++i) nearest.offer(score(i), near_[i]);
      return nearest.drain(distances, slots);
    }
    double exact[kMaxRankedByCounting];
    for (size_t i = 0; i < count; ++i) exact[i] = score(i);
    rank_by_counting(exact, count, [&](size_t i) { return near_[i]; }, k_, distances, slots);
  }

  const KeyStore& store_;
  const size_t k_;
  const Filter& filter_;
  const Kernels& kernels_ = kernels();
  const DistanceKernel distance_ = distance_kernel();
  float rough_[kMaxSlots];
  uint16_t near_[kMaxSlots];  // Slots, ascending.
};

}  // namespace ecore::knn::kdtree

// The k nearest of the candidates offered so far, ranked by (distance, slot).
//
// Layout: a max-heap, so the one to beat is at the front. offer() is O(log k).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "knn/vectors.hpp"

namespace ecore::knn {

class Nearest {
 public:
  // Needs k >= 1.
  explicit Nearest(size_t k = 1) : k_(k) {}

  void reset(size_t k) {
    k_ = k;
    heap_.clear();
  }

  bool full() const { return heap_.size() == k_; }

  // Only a candidate strictly farther than this may be pruned: at a tie, the lower slot wins.
  double bound() const { return full() ? heap_.front().first : kFar; }

  // Each slot may be offered once. Returns whether it is now among the k nearest.
  bool offer(double distance, int64_t slot) {
    const Neighbor candidate{distance, slot};
    if (full()) {
      if (!(candidate < heap_.front())) return false;
      std::pop_heap(heap_.begin(), heap_.end());
      heap_.pop_back();
    }
    heap_.push_back(candidate);
    std::push_heap(heap_.begin(), heap_.end());
    return true;
  }

  // Writes k results, nearest first and padded with inf and -1, and starts afresh.
  void drain(double* distances, int64_t* slots) {
    std::sort(heap_.begin(), heap_.end());
    for (size_t i = 0; i < k_; ++i) {
      distances[i] = i < heap_.size() ? heap_[i].first : kFar;
      slots[i] = i < heap_.size() ? heap_[i].second : -1;
    }
    heap_.clear();
  }

 private:
  using Neighbor = std::pair<double, int64_t>;
  static constexpr double kFar = std::numeric_limits<double>::infinity();

  size_t k_;
  std::vector<Neighbor> heap_;
};

// Writes how many of the values are below each. Both arrays have room for a multiple of 16.
inline void count_lower(const double* values, size_t count, int64_t* lower) {
  with_vectors([=](auto level) ECORE_VECTORISED {
    using Doubles = Vector<decltype(level), double>;
    constexpr size_t kEach = sizeof(Doubles) / sizeof(double), kVectors = kEach < 8 ? 4 : 2;
    for (size_t first = 0; first < count; first += kVectors * kEach) {
      Doubles own[kVectors];
      Vector<decltype(level), int64_t> below[kVectors] = {};
      for (size_t i = 0; i < kVectors; ++i)
        std::memcpy(&own[i], values + first + i * kEach, sizeof(Doubles));
      for (size_t other = 0; other < count; ++other) {
        for (size_t i = 0; i < kVectors; ++i) below[i] -= values[other] < own[i];
      }
      for (size_t i = 0; i < kVectors; ++i)
        std::memcpy(lower + first + i * kEach, &below[i], sizeof(Doubles));
    }
  });
}

// Writes the k nearest of `count` keys, as Nearest::drain does. Their slots must be ascending. For
// a hundred keys or so, counting is faster than a heap.
template <size_t Room, class SlotOf>
void rank_by_counting(const double (&exact)[Room], size_t count, SlotOf slot_of, size_t k,
                      double* distances, int64_t* slots) {
  static_assert(Room % 16 == 0 && Room < UINT16_MAX);
  int64_t lower[Room];
  count_lower(exact, count, lower);
  uint16_t order[Room];
  std::fill_n(order, count, UINT16_MAX);
  for (size_t i = 0; i < count; ++i) {
    uint16_t* place = order + lower[i];
    while (*place != UINT16_MAX) ++place;  // Ties keep their order.
    *place = static_cast<uint16_t>(i);
  }
  const size_t found = std::min(k, count);
  for (size_t i = 0; i < found; ++i) {
    distances[i] = exact[order[i]];
    slots[i] = slot_of(order[i]);
  }
  std::fill(distances + found, distances + k, std::numeric_limits<double>::infinity());
  std::fill(slots + found, slots + k, -1);
}

}  // namespace ecore::knn

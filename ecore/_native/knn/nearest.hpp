// The k nearest of the candidates offered so far, ranked by (distance, slot).
//
// Layout: a max-heap, so the one to beat is at the front. offer() is O(log k).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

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

// Writes the k nearest of `count` keys, as Nearest::drain does. Their slots must be ascending. For
// a few dozen keys, counting is faster than a heap.
template <class SlotOf>
void rank_by_counting(const double* exact, size_t count, SlotOf slot_of, size_t k,
                      double* distances, int64_t* slots) {
  std::fill_n(distances, k, std::numeric_limits<double>::infinity());
  std::fill_n(slots, k, -1);
  for (size_t i = 0; i < count; ++i) {
    size_t place = 0;
    for (size_t j = 0; j < i; ++j) place += exact[j] <= exact[i];
    for (size_t j = i + 1; j < count; ++j) place += exact[j] < exact[i];
    if (place >= k) continue;
    distances[place] = exact[i];
    slots[place] = slot_of(i);
  }
}

}  // namespace ecore::knn

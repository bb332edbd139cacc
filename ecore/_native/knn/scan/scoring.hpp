// Gives some keys of a small table their exact distances, and ranks them.
//
// Each function writes k results as Nearest::drain does. Complexity: O(dim) a key.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "knn/key_store.hpp"

namespace ecore::knn::scan {

// Up to this many keys, scoring them all costs less than choosing among them first.
inline constexpr size_t kFewKeys = 48;

// The slots must be live and ascending.
inline void score_listed(const KeyStore& store, const float* query, const uint16_t* listed,
                         size_t count, size_t k, double* distances, int64_t* slots) {
  constexpr size_t kMaxCounted = 160;
  double exact[kMaxCounted];
  if (count <= kMaxCounted) {
    squared_distances(query, store.keys(), store.dim(), listed, count, exact);
    return rank_by_counting(exact, count, [&](size_t i) { return listed[i]; }, k, distances, slots);
  }
  Nearest nearest(k);
  for (size_t first = 0; first < count; first += kMaxCounted) {
    const size_t some = std::min(kMaxCounted, count - first);
    squared_distances(query, store.keys(), store.dim(), listed + first, some, exact);
    for (size_t i = 0; i < some; ++i) nearest.offer(exact[i], listed[first + i]);
  }
  nearest.drain(distances, slots);
}

inline bool is_few_in_a_row(const KeyStore& store) {
  return store.size() <= kFewKeys && store.size() == store.extent();
}

// Scores every key of such a store.
inline void score_few(const KeyStore& store, const float* query, size_t k, double* distances,
                      int64_t* slots) {
  static constexpr auto kAll = [] {
    std::array<uint16_t, kFewKeys> all{};
    for (uint16_t slot = 0; slot < kFewKeys; ++slot) all[slot] = slot;
    return all;
  }();
  score_listed(store, query, kAll.data(), store.size(), k, distances, slots);
}

}  // namespace ecore::knn::scan

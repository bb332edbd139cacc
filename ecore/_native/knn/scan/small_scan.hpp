// Searches a small table exactly, with no tree: it compares every key's byte codes, and then scores
// the little more than k that may be among the nearest. With only a few keys, it scores them all.
//
// Complexity: O(keys dim) for a query.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <new>

#include "knn/key_store.hpp"
#include "knn/scan/codes.hpp"
#include "knn/scan/scoring.hpp"
#include "knn/vectors.hpp"

namespace ecore::knn::scan {

class SmallScan {
 public:
  // The most slots for which it serves in place of a tree. Their codes must fit the cache.
  static size_t most_slots(size_t dim) {
    return dim > Codes::kMaxWidth ? 0 : std::min((size_t{1} << 19) / dim, kMaxSlots);
  }

  explicit SmallScan(const KeyStore& store)
      : store_(store), codes_(store, most_slots(store.dim())) {}

  // All but these two need a store with no more slots in use than that.
  size_t nbytes() const { return codes_.nbytes(); }
  void clear() { codes_.clear(); }

  void update(const int64_t* slots, size_t count) { codes_.update(slots, count); }

  // After this, any number of threads may call run() with that k. A table that has no memory for
  // its codes can still be searched: all its keys are scored.
  void prepare(size_t k) {
    try {
      if (needs_codes(k)) codes_.make();
    } catch (const std::bad_alloc&) {
      codes_.clear();
    }
  }

  // Writes k results as Nearest::drain does, and returns the bytes read.
  size_t run(const float* query, size_t k, const Filter& filter, double* distances,
             int64_t* slots) const {
    uint16_t near[kMaxSlots + kSpare];  // Slots, ascending.
    const bool by_codes = needs_codes(k) && codes_.are_made();
    const size_t count = by_codes ? list_near(query, k, filter, near) : list_all(filter, near);
    score_listed(store_, query, near, count, k, distances, slots);
    return (by_codes * store_.extent() + count * sizeof(float)) * store_.dim();
  }

 private:
  static constexpr size_t kMaxSlots = 2016;
  static constexpr size_t kMaxBlocks = (kMaxSlots + kBlockKeys - 1) / kBlockKeys;
  static constexpr size_t kColumns = 32;  // Estimates are laid out in a multiple of this many.
  static constexpr size_t kSpare = 2;     // Listing writes this many slots before it counts them.

  bool needs_codes(size_t k) const { return store_.size() > std::max(2 * k, kFewKeys); }

  size_t list_all(const Filter& filter, uint16_t* near) const {
    const uint8_t* live = store_.live_flags();
    size_t count = 0;
    for (size_t slot = 0; slot < store_.extent(); ++slot) {
      near[count] = static_cast<uint16_t>(slot);
      count += live[slot] && filter.allows(slot);
    }
    return count;
  }

  size_t list_near(const float* query, size_t k, const Filter& filter, uint16_t* near) const {
    alignas(kCacheLine) int8_t bytes[Codes::kMaxWidth];
    alignas(kCacheLine) float estimates[kMaxBlocks * kBlockKeys];
    const Coded coded = codes_.encode(query, bytes);
    const Blocks blocks = codes_.blocks();
    estimate(blocks, coded, estimates);
    for (size_t slot = 0; filter.mask && slot < store_.extent(); ++slot)
      estimates[slot] = filter.allows(slot) ? estimates[slot] : HUGE_VALF;
    double limit =
        codes_.widened(coded, at_least_k_within(estimates, blocks.count * kBlockKeys, k));
    if (filter.ceiling != Filter::kNoCeiling)
      limit = std::min(limit, codes_.most_within(coded, filter.ceiling));
    // A finite limit admits no empty slot.
    limit = std::min<double>(std::numeric_limits<float>::max(), limit);
    uint64_t marks[kMaxBlocks];
    mark_within(estimates, blocks.count, static_cast<float>(limit), marks);
    return list_marked(marks, blocks.count, near);
  }

  // An estimate that at least k do not exceed, and seldom many more: the k-th least of the minima
  // of 2k or more columns.
  static float at_least_k_within(const float* estimates, size_t count, size_t k) {
    const size_t width = round_up(2 * k, kColumns);
    alignas(kCacheLine) float least[kMaxBlocks * kBlockKeys];
    float limit = 0;
    with_vectors([&](auto level) ECORE_VECTORISED {
      using Floats = Vector<decltype(level), float>;
      constexpr size_t kEach = sizeof(Floats) / sizeof(float), kVectors = kColumns / kEach;
      const auto row = [](const float* values) { return reinterpret_cast<const Floats*>(values); };
      for (size_t column = 0; column < width; column += kColumns) {
        Floats lows[kVectors];
        for (size_t i = 0; i < kVectors; ++i) lows[i] = row(estimates + column)[i];
        for (size_t at = column + width; at < count; at += width) {
          for (size_t i = 0; i < kVectors; ++i)
            lows[i] = lows[i] < row(estimates + at)[i] ? lows[i] : row(estimates + at)[i];
        }
        for (size_t i = 0; i < kVectors; ++i)
          reinterpret_cast<Floats*>(least + column)[i] = lows[i];
      }
      Floats most{};
      for (size_t column = 0; column < width; column += kColumns) {
        const Floats* own = row(least + column);
        Vector<decltype(level), int32_t> below[kVectors] = {};
        for (size_t other = 0; other < width; ++other) {
          for (size_t i = 0; i < kVectors; ++i) below[i] -= least[other] < own[i];
        }
        for (size_t i = 0; i < kVectors; ++i) {
          const Floats kept = below[i] < static_cast<int32_t>(k) ? own[i] : most;
          most = most > kept ? most : kept;
        }
      }
      float lanes[kEach];
      std::memcpy(lanes, &most, sizeof lanes);
      kdtree::Float4 four{};
      for (size_t i = 0; i < kEach; i += 4) four = kdtree::max4(four, kdtree::load4(lanes + i));
      limit = kdtree::largest4(four);
    });
    return limit;
  }

  // A block seldom has more than kSpare marks, so that many are listed without a branch.
  static size_t list_marked(const uint64_t* marks, size_t blocks, uint16_t* near) {
    constexpr uint64_t kLast = uint64_t{1} << 63;
    size_t count = 0;
    for (size_t block = 0; block < blocks; ++block) {
      uint64_t left = marks[block];
      do {
        for (size_t i = 0; i < kSpare; ++i, left &= left - 1) {
          near[count] = static_cast<uint16_t>(block * kBlockKeys + lowest_bit(left | kLast));
          count += left != 0;
        }
      } while (left);
    }
    return count;
  }

  const KeyStore& store_;
  Codes codes_;
};

}  // namespace ecore::knn::scan

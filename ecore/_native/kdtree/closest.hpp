// Finds the one nearest key for each of a batch of queries, among narrow keys that are few or hard
// to prune, where comparing them all as 16-bit integers is faster than walking the tree.
//
// Layout: keys and queries are rounded to one grid. Queries lie in panels, one in each vector lane.
// The kernel finds the group of keys with the nearest codes, and that group is scored. Its best key
// stands only if every other group is farther by more than rounding could explain.
// Complexity: O(keys dim) for a query, and as much again for the batch.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "distance.hpp"
#include "float4.hpp"
#include "grid.hpp"
#include "kernels.hpp"
#include "key_store.hpp"

namespace ecore::kdtree {

class Closest {
 public:
  static constexpr size_t kMostWidth = 32;

  // Needs a query, and a store with a key that is no more than kMostWidth wide.
  Closest(const KeyStore& store, const float* queries, size_t count)
      : store_(store),
        dim_(store.dim()),
        pairs_((dim_ + 1) / 2),
        group_(store.size() < kGroupedFrom ? 1 : kProductKeys),
        queries_(queries),
        count_(count),
        error_(std::sqrt(static_cast<double>(dim_)) + kFloatError),
        offsets_(round_up(count, kPanelQueries) / 4 * 2 * pairs_) {
    list_keys();
    choose_centre();
    const double longest = std::max<double>(longest_key(), centre_queries());
    scale_ = static_cast<float>(kCodeLength / std::sqrt(longest + kUnderflow));
    round_keys();
  }

  // Writes a panel's rows of squared distances and slots. A slot is -1 if it is too close to call.
  void operator()(size_t panel, double* distances, int64_t* slots) const {
    PanelRow codes[kMostWidth / 2];
    int32_t norms[kPanelQueries];
    round_panel(panel, codes, norms);
    Leaders leaders;
    kernels_.lead({codes_.data(), norms_.data(), norms_.size(), pairs_, group_}, codes, leaders);
    const size_t first = panel * kPanelQueries, lanes = std::min(count_ - first, kPanelQueries);
    for (size_t lane = 0, row = first; lane < lanes; ++lane, ++row) {
      const auto [distance, slot] = best_of_group(query(row), leaders.first_key[lane]);
      const double others = static_cast<double>(leaders.runner_up[lane]) + norms[lane];
      const double reach = std::sqrt(distance) * scale_ + error_;
      distances[row] = distance;
      slots[row] = others > reach * reach ? int64_t{slot} : -1;
    }
  }

 private:
  static constexpr size_t kGroupedFrom = 512;  // Groups save on each key, and cost on each query.
  static constexpr float kCodeLength = 16000;  // Twice a code fits 16 bits, and a score 30.
  static constexpr int32_t kPaddingNorm = 1 << 30;
  static constexpr float kUnderflow = 0x1p-80f;
  // Rounding moves a key and a query by half a step each on every axis. The float32 arithmetic
  // before it moves each by under kCodeLength * 2^-22 steps more.
  static constexpr double kFloatError = 0.1;

  const float* query(size_t row) const { return queries_ + row * dim_; }

  // In order of slot, with the last repeated to fill its group.
  void list_keys() {
    slots_.resize(store_.extent());
    for (size_t slot = 0, count = 0; slot < store_.extent(); ++slot) {
      slots_[count] = static_cast<Slot>(slot);
      count += store_.live(slot);
    }
    slots_.resize(store_.size());
    slots_.resize(round_up(store_.size(), kProductKeys), slots_.back());
  }

  // Any centre would be correct.
  void choose_centre() {
    const float *a = query(0), *b = query(count_ / 2), *c = query(count_ - 1);
    for (size_t i = 0; i < dim_; ++i) centre_[i] = median(a[i], b[i], c[i]);
  }

  double longest_key() const {
    double longest = 0;
    for (const Slot slot : slots_) {
      longest = std::max(longest, distance_(store_.key(slot), centre_, dim_));
    }
    return longest;
  }

  // Returns the longest squared offset.
  float centre_queries() {
    Float4 longest{};
    for (size_t row = 0; row < count_; row += 4) {
      const auto at = [&](size_t i) { return query(std::min(row + i, count_ - 1)); };
      const float *a = at(0), *b = at(1), *c = at(2), *d = at(3);
      Float4 *offsets = &offsets_[row / 4 * 2 * pairs_], squared{};
      for (size_t i = 0; i < dim_; ++i) {
        offsets[i] = Float4{a[i], b[i], c[i], d[i]} - centre_[i];
        squared += offsets[i] * offsets[i];
      }
      longest = max4(longest, squared);
    }
    return largest4(longest);
  }

  void round_keys() {
    codes_.resize(slots_.size() * 2 * pairs_);
    norms_.resize(slots_.size(), kPaddingNorm);
    for (size_t i = 0; i < store_.size(); ++i) {
      int16_t* codes = &codes_[i * 2 * pairs_];
      portable::round_finely(store_.key(slots_[i]), centre_, scale_, dim_, codes);
      int32_t norm = 0;
      for (size_t axis = 0; axis < dim_; ++axis) norm += codes[axis] * codes[axis];
      norms_[i] = norm;
    }
  }

  // Writes -2 times the queries' codes, and the codes' squared lengths.
  void round_panel(size_t panel, PanelRow* rows, int32_t* norms) const {
    for (size_t lane = 0; lane < kPanelQueries; lane += 4) {
      const Float4* offsets = &offsets_[(panel * kPanelQueries + lane) / 4 * 2 * pairs_];
      Int4 squared{};
      for (size_t pair = 0; pair < pairs_; ++pair) {
        const Int4 even = truncate4(round4(offsets[2 * pair] * scale_));
        const Int4 odd = truncate4(round4(offsets[2 * pair + 1] * scale_));
        squared += even * even + odd * odd;
        const Int4 both = (even * -2 & 0xFFFF) | odd * (-2 * 0x10000);
        std::memcpy(rows[pair].codes[lane], &both, sizeof both);
      }
      std::memcpy(norms + lane, &squared, sizeof squared);
    }
  }

  std::pair<double, Slot> best_of_group(const float* wanted, size_t first) const {
    double least = HUGE_VAL;
    size_t best = first;
    for (size_t i = first; i < first + group_; ++i) {
      const double distance = distance_(wanted, store_.key(slots_[i]), dim_);
      best = distance < least ? i : best;
      least = std::min(least, distance);
    }
    return {least, slots_[best]};
  }

  const KeyStore& store_;
  const size_t dim_, pairs_, group_;
  const float* const queries_;
  const size_t count_;
  const double error_;  // In steps of the grid.
  const Kernels& kernels_ = kernels();
  const DistanceKernel distance_ = distance_kernel();
  float centre_[kMostWidth];
  float scale_ = 0;
  std::vector<Float4> offsets_;  // (queries / 4, 2 pairs): from the centre.
  std::vector<Slot> slots_;
  std::vector<int16_t> codes_;  // (keys, 2 pairs)
  std::vector<int32_t> norms_;
};

}  // namespace ecore::kdtree

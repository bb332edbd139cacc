// Searches the leaves that a walk reaches by their sign codes, and scores the keys that those
// leave.
//
// A key that is likely to be among the nearest is scored with its leaf, to tighten the bound. The
// doubtful ones wait until the end, when the bound rules most of them out.
// Complexity: O(keys dim / 8) for a leaf.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "knn/kdtree/lanes.hpp"
#include "knn/kdtree/leaves.hpp"
#include "knn/kdtree/query.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class SignScan {
 public:
  SignScan(const KeyStore& store, const Leaves& leaves, size_t k)
      : store_(store), leaves_(leaves), k_(k) {}

  size_t bytes_read() const { return bytes_read_; }
  size_t keys_scored() const { return keys_scored_; }

  // `gap` is the squared distance to the leaf's box. The query must have no mask.
  void add(Query& query, LeafId id, float gap) {
    const Leaf& leaf = leaves_[id];
    const float* centre = leaves_.mixed_centre(id);
    const float squared = query.signs().squared_distance_to(centre);
    bytes_read_ += store_.dim() * sizeof(float);
    const bool may_hold_equal = gap <= squared * 0x1p-20f;
    sure_ = may_hold_equal ? query.signs().worst_if_equal(centre) : -kInfinity;
    const size_t count =
        estimate(leaf, query.signs().lookup(squared, query.margin()), limit(query));
    if (count == 0) return;
    if (count > 4 * k_) score_likeliest(query, leaf);

    const float allowance = query.margin() * std::sqrt(squared);
    take_near(leaf, [&](size_t key) {
      const float slope = leaves_.signs(leaf, key).slopes()[key % kSheetKeys];
      const bool likely = !(lower_[key] + slope * allowance > query.squared_reach());
      (likely ? likely_ : query.suspects()).push_back(suspect(leaf, key));
    });
    score_likely(query);
  }

  // Few of the doubtful keys tighten the bound, so sorting them would cost more than it saves.
  void finish(Query& query) { score(query, query.suspects()); }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static constexpr size_t kBytesAhead = 6 << 10, kMinKeysAhead = 3;  // Of the keys to be scored.

  float limit(const Query& query) const { return std::max(query.squared_reach(), sure_); }

  Suspect suspect(const Leaf& leaf, size_t key) const {
    return {lower_[key] > sure_ ? lower_[key] : -kInfinity, &leaves_.slot(leaf, key)};
  }

  // Fills lower_ and near_, and counts the near keys.
  size_t estimate(const Leaf& leaf, const SignLookup& lookup, float limit) {
    const size_t sheets = (leaf.count + kSheetKeys - 1) / kSheetKeys;
    kernels_.estimate(leaf.sign_sheets, sheets, lookup, limit, lower_, near_);
    if (const size_t rest = leaf.count % kSheetKeys) near_[sheets - 1] &= (uint64_t{1} << rest) - 1;
    size_t count = 0;
    for (size_t i = 0; i < sheets; ++i) count += count_of(near_[i]);
    bytes_read_ += leaf.count * leaves_.shape().sign_bytes;
    return count;
  }

  template <class Take>
  void take_near(const Leaf& leaf, Take take) const {
    for (size_t first = 0; first < leaf.count; first += kSheetKeys) {
      for (uint64_t left = near_[first / kSheetKeys]; left; left &= left - 1)
        take(first + lowest_bit(left));
    }
  }

  uint64_t within(size_t first, float limit) const {
    return lanes_within(lower_ + first, limit) |
           uint64_t{lanes_within(lower_ + first + kLanes, limit)} << kLanes;
  }

  // The keys with the least estimates go first, and their distances rule out most of the others.
  void score_likeliest(Query& query, const Leaf& leaf) {
    const size_t padded = round_up(leaf.count, kSheetKeys);
    std::fill(lower_ + leaf.count, lower_ + padded, kInfinity);
    const float least = at_least_k_within(lower_, padded, k_);
    for (size_t first = 0; first < padded; first += kSheetKeys) {
      uint64_t& near = near_[first / kSheetKeys];
      uint64_t left = near & within(first, least);
      for (near &= ~left; left; left &= left - 1)
        likely_.push_back(suspect(leaf, first + lowest_bit(left)));
    }
    score_likely(query);
    for (size_t first = 0; first < padded; first += kSheetKeys)
      near_[first / kSheetKeys] &= within(first, limit(query));
  }

  void score_likely(Query& query) {
    std::sort(likely_.begin(), likely_.end());
    score(query, likely_);
  }

  // Most keys are too far, which float32 shows sooner.
  void offer(Query& query, Slot slot) const {
    const float* key = store_.key(slot);
    const size_t dim = store_.dim();
    if (query.excludes_rough(kernels_.rough_distance(query.key(), key, dim / 32 * 32))) return;
    if (query.nearest().offer(distance_(query.key(), key, dim), slot)) query.tighten();
  }

  // Empties the list.
  void score(Query& query, std::vector<Suspect>& suspects) {
    const auto is_out = [&](const Suspect& one) { return one.lower > query.squared_reach(); };
    suspects.erase(std::remove_if(suspects.begin(), suspects.end(), is_out), suspects.end());
    for (const Suspect& one : suspects) prefetch(one.slot);
    const size_t dim = store_.dim();
    const size_t ahead = std::max(kBytesAhead / (dim * sizeof(float)), kMinKeysAhead);
    for (size_t i = 0, fetched = 0; i < suspects.size(); ++i) {
      if (is_out(suspects[i])) continue;
      for (; fetched < std::min(i + ahead, suspects.size()); ++fetched) {
        if (is_out(suspects[fetched])) continue;
        const float* key = store_.key(*suspects[fetched].slot);
        for (size_t at = 0; at < dim; at += kCacheLine / sizeof(float)) prefetch_far(key + at);
      }
      offer(query, *suspects[i].slot);
      ++keys_scored_;
      bytes_read_ += dim * sizeof(float);
    }
    suspects.clear();
  }

  const KeyStore& store_;
  const Leaves& leaves_;
  const size_t k_;
  const Kernels& kernels_ = kernels();
  const DistanceKernel distance_ = distance_kernel();
  std::vector<Suspect> likely_;
  // Of the leaf in hand: each key's estimate less the margin, the keys within reach, and the value
  // up to which a key may be equal to the query.
  float lower_[kMaxLeafKeys];
  uint64_t near_[kMaxLeafKeys / kSheetKeys];
  float sure_;
  size_t bytes_read_ = 0, keys_scored_ = 0;
};

}  // namespace ecore::knn::kdtree

// Searches one leaf: filters its keys by their codes, and scores the few that remain exactly.
//
// Codes are compared 16 axes at a time, and a block of 16 keys is dropped as soon as all of them
// are out of reach. With c a key's codes and q the rounded query, over the axes so far, a key's sum
// is at most 4 (|c - q|^2 - |q|^2), in exact integer arithmetic.
// Complexity: O(keys dim) at worst, and often only the first stage of that.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "knn/distance.hpp"
#include "knn/kdtree/kernels.hpp"
#include "knn/kdtree/leaves.hpp"
#include "knn/kdtree/query.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class LeafScan {
 public:
  LeafScan(const KeyStore& store, const Leaves& leaves, size_t k)
      : store_(store), shape_(leaves.shape()), leaves_(leaves), k_(k) {}

  size_t bytes_read() const { return bytes_read_; }
  size_t keys_scored() const { return keys_scored_; }

  // A leaf is `cold` unless it is known to be in the cache.
  void operator()(Query& query, LeafId id, bool cold) {
    const Leaf& leaf = leaves_[id];
    const BlockSet blocks = filter(query, id, cold);
    if (blocks == 0) return;

    Selection near{};
    if (kernels_.select(sums_, blocks, limit(query, leaf), near.keys) > enough()) {
      // Codes say little about a leaf that is tiny beside its distance, or that has outliers.
      if (query.excludes_ball(distance_to_origin(query, id), leaf.radius)) return;
      // The likeliest keys go first, and their distances rule out most of the others.
      const Selection likeliest = select_likeliest(blocks, limit(query, leaf));
      score(query, leaf, blocks, likeliest);
      kernels_.select(sums_, blocks, limit(query, leaf), near.keys);
      for (size_t i = 0; i < kMaxBlocks; ++i) near.keys[i] &= ~likeliest.keys[i];
    }
    score(query, leaf, blocks, near);
  }

 private:
  static constexpr size_t kMaxBlocks = kMaxLeafKeys / kBlockKeys;
  static constexpr size_t kPrefetchedBlocks = 4;
  static constexpr size_t kRoughFrom = 96;  // The width from which keep_roughly_near pays.
  static constexpr int32_t kZeros[kMaxLeafKeys] = {};
  // Sums are at least -8 |q|^2, less a little. Filtering stops before that could wrap around.
  static constexpr double kLongestQuery = 1 << 27;

  struct Selection {
    KeySet keys[kMaxBlocks];
  };

  size_t enough() const { return k_ + k_ / 4 + 2; }

  double distance_to_origin(const Query& query, LeafId id) const {
    return distance_(query.point(), leaves_.origin(id), shape_.width);
  }

  // The largest sum that a key within reach can have.
  int32_t limit(const Query& query, const Leaf& leaf) const {
    const double steps = query.steps_within_reach(leaf.scale, error_);
    return static_cast<int32_t>(std::min(double{INT32_MAX}, 4 * (steps * steps - length_) + 1));
  }

  // Returns the blocks that survive every stage, with their keys' sums in sums_.
  BlockSet filter(const Query& query, LeafId id, bool cold) {
    const Leaf& leaf = leaves_[id];
    BlockSet blocks = UINT64_MAX >> (kMaxBlocks - (leaf.count + kBlockKeys - 1) / kBlockKeys);
    Stage stage{};
    stage.chunks = leaf.chunks;
    stage.shift = shape_.chunk_shift - static_cast<unsigned>(lowest_bit(kBlockKeys));
    stage.before = kZeros;
    stage.sums = sums_;
    RoundedQuery rounded;
    double squared_error = 0;
    length_ = 0;
    for (size_t index = 0; index < shape_.stages && blocks; ++index) {
      stage.offset = shape_.offset(index);
      stage.rows = shape_.rows(index);
      stage.cold = cold ? blocks : 0;
      for (size_t i = 0; i < kPrefetchedBlocks && stage.cold; ++i) stage.prefetch_next();
      const size_t lane = index % kRoundedStages;
      if (lane == 0) {
        rounded.round(shape_, index, query.point(), leaves_.origin(id), leaf.scale, leaf.outliers);
      }
      if (length_ + rounded.squared_length(lane) > kLongestQuery && index > 0) break;
      length_ += rounded.squared_length(lane);
      squared_error += rounded.squared_error(lane);
      error_ = rounding_error(leaf, index + 1, squared_error);
      bytes_read_ += block_bytes(stage.rows) * count_of(blocks);
      blocks = kernels_.add_stage(stage, rounded.codes(lane), blocks, limit(query, leaf));
      stage.before = sums_;
    }
    return blocks;
  }

  // How far rounding can have moved the query and a key, together, over some stages. In float32,
  // each of 16 axes is off by under 4096 * 2^-21 steps, and each measured error by under 2^-20 of
  // itself, which is at most 2 * 187 steps a stage: 0.01 for each stage covers both.
  static double rounding_error(const Leaf& leaf, size_t stages, double query_squared_error) {
    const float root = std::sqrt(static_cast<float>(stages));
    return std::sqrt(query_squared_error) + std::min(leaf.error, 2 * root) + 0.01f * root;
  }

  // Marks k keys or a few more, those with the least sums, by bisecting the limit.
  Selection select_likeliest(BlockSet blocks, int32_t limit) const {
    Selection chosen{};
    const double farthest = std::sqrt(length_) + 100 * std::sqrt(static_cast<double>(shape_.dim));
    auto low = static_cast<int64_t>(-4 * length_);
    auto high = std::min<int64_t>(limit, static_cast<int64_t>(4 * (farthest * farthest - length_)));
    for (;;) {
      const auto middle = static_cast<int32_t>(low + (high - low) / 2);
      const size_t count = kernels_.select(sums_, blocks, middle, chosen.keys);
      if (low >= high || count - k_ <= enough() - k_) return chosen;
      low = count < k_ ? middle + int64_t{1} : low;
      high = count < k_ ? high : middle;
    }
  }

  void score(Query& query, const Leaf& leaf, BlockSet blocks, const Selection& chosen) {
    Slot slots[kMaxLeafKeys];
    size_t count = 0;
    while (blocks) {
      // Four blocks at a time, for fewer unpredictable branches.
      const size_t block = lowest_bit(blocks) / 4 * 4, first = block * kBlockKeys;
      blocks &= ~(BlockSet{0xF} << block);
      uint64_t set = 0;
      for (size_t i = 0; i < 4; ++i) set |= uint64_t{chosen.keys[block + i]} << (i * kBlockKeys);
      set &= UINT64_MAX >> (64 - std::min<size_t>(leaf.count - first, 64));
      for (; set; set &= set - 1) {
        slots[count] = leaves_.slot(leaf, first + lowest_bit(set));
        if (query.filter().allows(slots[count])) prefetch_key(slots[count++]);
      }
    }
    if (count == 0) return;
    keys_scored_ += count;
    bytes_read_ += count * shape_.dim * sizeof(float);
    if (shape_.dim >= kRoughFrom && query.bounded()) count = keep_roughly_near(query, slots, count);
    double distances[kMaxLeafKeys];
    for (size_t i = 0; i < count; ++i) {
      distances[i] = distance_(query.key(), store_.key(slots[i]), shape_.dim);
    }
    for (size_t i = 0; i < count; ++i) query.nearest().offer(distances[i], slots[i]);
    query.tighten();
  }

  // For wide keys, float32 is several times cheaper than the exact distance.
  size_t keep_roughly_near(const Query& query, Slot* slots, size_t count) const {
    const size_t size = shape_.dim / 32 * 32;
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      const float rough = kernels_.rough_distance(query.key(), store_.key(slots[i]), size);
      slots[kept] = slots[i];
      kept += !query.excludes_roughly(rough, size);
    }
    return kept;
  }

  void prefetch_key(Slot slot) const {
    const float* key = store_.key(slot);
    const size_t floats = std::min<size_t>(shape_.dim, 64);
    for (size_t i = 0; i < floats; i += kCacheLine / sizeof(float)) prefetch(key + i);
  }

  const KeyStore& store_;
  const Shape shape_;
  const Leaves& leaves_;
  const size_t k_;
  const Kernels& kernels_ = kernels();
  const DistanceKernel distance_ = distance_kernel();

  size_t bytes_read_ = 0;
  size_t keys_scored_ = 0;

  // Of the last leaf filtered, over the stages that were read.
  double length_ = 0;  // |q|^2
  double error_ = 0;
  alignas(kCacheLine) int32_t sums_[kMaxLeafKeys];
};

}  // namespace ecore::knn::kdtree

// Searches one leaf: filters its keys by their codes, and scores the few that remain exactly.
//
// Codes are compared 16 axes at a time, and a block of 16 keys is dropped as soon as all of them
// are out of reach. Complexity: O(keys dim) at worst, and often only the first stage of that.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "distance.hpp"
#include "key_store.hpp"
#include "leaves.hpp"
#include "query.hpp"

namespace ecore::kdtree {

class LeafScan {
 public:
  LeafScan(const KeyStore& store, const Leaves& leaves, size_t k)
      : store_(store), shape_(store.dim()), leaves_(leaves), k_(k) {}

  // `next` is a leaf whose codes will be wanted soon, or null.
  void operator()(Query& query, LeafId id, const Leaf* next) {
    const Leaf& leaf = leaves_[id];
    const BlockSet blocks = filter(query, id, next);
    if (blocks == 0) return;

    KeySet keys[kLeafBlocks] = {}, scored[kLeafBlocks] = {};
    const int32_t limit = query.code_limit(leaf.scale, rounding_);
    if (kernels_.select(sums_, blocks, limit, keys) > enough()) {
      // Codes say little about a leaf that is tiny beside its distance, or that has clipped keys.
      if (query.bounded() && query.excludes_ball(distance_to_origin(query, id), leaf.radius))
        return;
      // The likeliest keys go first, and their distances rule out most of the others.
      select_likeliest(leaf, blocks, limit, scored);
      score(query, leaf, blocks, scored);
      kernels_.select(sums_, blocks, query.code_limit(leaf.scale, rounding_), keys);
      for (size_t block = 0; block < kLeafBlocks; ++block) keys[block] &= ~scored[block];
    }
    score(query, leaf, blocks, keys);
  }

 private:
  // Sums start here: at zero for a leaf's keys, and out of reach for the rest of their last block.
  static constexpr auto kFirstSums = [] {
    std::array<int32_t, kLeafKeys + kBlockKeys> sums{};
    for (size_t i = kLeafKeys; i < sums.size(); ++i) sums[i] = 1 << 30;
    return sums;
  }();

  size_t enough() const { return k_ + k_ / 4 + 2; }

  double distance_to_origin(const Query& query, LeafId id) const {
    return distance_(query.point(), leaves_.origin(id), shape_.width);
  }

  // Returns the blocks that survive every stage, with their keys' sums in sums_.
  BlockSet filter(const Query& query, LeafId id, const Leaf* next) {
    const Leaf& leaf = leaves_[id];
    // Clipping brings two numbers closer only if both are clipped alike.
    const float clip = leaf.clipped ? kKeyCodeLimit : kQueryCodeLimit;
    QueryCodes codes;
    Stage stage{leaf.chunks, &codes, 0, 0, &kFirstSums[kLeafKeys - leaf.count], sums_};
    BlockSet blocks = (1u << (leaf.count + kBlockKeys - 1) / kBlockKeys) - 1;
    for (size_t axis = 0; axis < shape_.width && blocks; axis += kStageAxes) {
      if (axis % QueryCodes::kAxes == 0) {
        const size_t axes = std::min(QueryCodes::kAxes, shape_.stride - axis);
        kernels_.quantise(query.point() + axis, leaves_.origin(id) + axis, leaf.scale, clip, axes,
                          codes);
      }
      stage.first_axis = axis;
      stage.rows = shape_.rows(axis);
      if (next && 2 * kBlockKeys * __builtin_popcount(blocks) >= leaf.count) {
        prefetch_stage(*next, axis, stage.rows);
      }
      const float rounding = Query::rounding(std::min(axis + kStageAxes, shape_.dim));
      blocks = kernels_.add_stage(stage, blocks, query.code_limit(leaf.scale, rounding));
      stage.before = sums_;
    }
    return blocks;
  }

  static void prefetch_stage(const Leaf& leaf, size_t axis, size_t rows) {
    for (size_t first = 0; first < leaf.count; first += kChunkKeys) {
      const int8_t* codes = leaf.chunks[first / kChunkKeys] + axis * kChunkKeys;
      const size_t keys = std::min(round_up(leaf.count - first, kBlockKeys), kChunkKeys);
      for (size_t at = 0; at < keys * 2 * rows; at += kCacheLine) prefetch(codes + at);
    }
  }

  // Marks k keys or a few more, those with the least sums, by bisecting the limit.
  void select_likeliest(const Leaf& leaf, BlockSet blocks, int32_t limit, KeySet* keys) const {
    int32_t any_bit = 0;
    for (size_t i = 0; i < leaf.count; ++i) any_bit |= sums_[i];
    int32_t low = 0, high = std::min(limit, any_bit & INT32_MAX);
    for (;;) {
      const int32_t middle = low + (high - low) / 2;
      const size_t count = kernels_.select(sums_, blocks, middle, keys);
      if (low >= high || count - k_ <= enough() - k_) return;
      low = count < k_ ? middle + 1 : low;
      high = count < k_ ? high : middle;
    }
  }

  void score(Query& query, const Leaf& leaf, BlockSet blocks, const KeySet* keys) const {
    Slot slots[kLeafKeys];
    size_t count = 0;
    for (size_t first = 0; first < leaf.count; first += kChunkKeys) {
      for (uint64_t set = keys_of_chunk(leaf, first, blocks, keys); set; set &= set - 1) {
        slots[count] = leaves_.slot(leaf, first + static_cast<size_t>(__builtin_ctzll(set)));
        prefetch_key(slots[count++]);
      }
    }
    if (count == 0) return;
    double distances[kLeafKeys];
    for (size_t i = 0; i < count; ++i) {
      distances[i] = distance_(query.key(), store_.key(slots[i]), shape_.dim);
    }
    for (size_t i = 0; i < count; ++i) query.nearest().offer(distances[i], slots[i]);
    query.tighten();
  }

  static uint64_t keys_of_chunk(const Leaf& leaf, size_t first, BlockSet blocks,
                                const KeySet* keys) {
    uint64_t set = 0;
    for (size_t i = 0, block = first / kBlockKeys; i < kChunkBlocks; ++i, ++block) {
      set |= uint64_t{keys[block]} * (blocks >> block & 1) << (i * kBlockKeys);
    }
    return set & UINT64_MAX >> (kChunkKeys - std::min(leaf.count - first, kChunkKeys));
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
  const float rounding_ = Query::rounding(shape_.dim);
  alignas(kCacheLine) int32_t sums_[kLeafKeys];
};

}  // namespace ecore::kdtree

// Fills an empty tree with all of a store's keys, so that each is encoded only once.
//
// A sample of the keys lays out the tree, with empty leaves. Every key is then routed to its leaf,
// and each leaf is filled in one go. The keys that do not fit that layout are inserted one by one.
// It works a step at a time, so that its caller can hear Ctrl-C.
// Invariant: the tree cannot be searched or written until done(). Complexity: O(keys dim).
#pragma once

#include <algorithm>
#include <vector>

#include "base/random.hpp"
#include "knn/kdtree/tree.hpp"

namespace ecore::knn::kdtree {

class Build {
 public:
  // Needs at least one slot.
  Build(Tree& tree, const Shape& shape, std::vector<Slot> slots, Random& random)
      : tree_(tree), shape_(shape), slots_(std::move(slots)) {
    const size_t keys_each = shape.leaf_keys / kSampledInFullLeaf;
    std::vector<Slot> sample((slots_.size() + keys_each - 1) / keys_each);
    if (slots_.size() <= shape.leaf_keys) sample.resize(1);  // One leaf holds them all.
    for (Slot& slot : sample) slot = slots_[random.below(slots_.size())];
    homes_.resize(tree.lay_out(sample, kSampledInLeaf));
  }

  bool done() const { return slots_.empty() && homes_.empty() && strays_.empty(); }

  void take_step() {
    const size_t keys = 1 + kCoordinatesInStep / shape_.dim;
    if (!slots_.empty()) return route(keys);
    if (!homes_.empty()) return fill_last_leaf();
    for (size_t i = 0; i < keys && !strays_.empty(); ++i) {
      tree_.insert(strays_.back());
      strays_.pop_back();
    }
  }

 private:
  // A leaf is laid out with room to spare, as the sample tells its size only roughly.
  static constexpr size_t kSampledInFullLeaf = 128, kSampledInLeaf = 116;
  static constexpr size_t kCoordinatesInStep = 1 << 18;

  void route(size_t keys) {
    const size_t count = std::min(keys, slots_.size() - routed_);
    tree_.route(&slots_[routed_], count, points_, [&](Slot slot, LeafId leaf) {
      (homes_[leaf].size() < shape_.leaf_keys ? homes_[leaf] : strays_).push_back(slot);
    });
    routed_ += count;
    if (routed_ == slots_.size()) std::vector<Slot>().swap(slots_);
  }

  void fill_last_leaf() {
    const std::vector<Slot>& home = homes_.back();
    const auto leaf = static_cast<LeafId>(homes_.size() - 1);
    if (home.size() >= fewest_keys(shape_) || home.size() == routed_) {
      tree_.settle(leaf, home, points_);
    } else {
      strays_.insert(strays_.end(), home.begin(), home.end());
      tree_.drop(leaf);
    }
    homes_.pop_back();
  }

  Tree& tree_;
  const Shape& shape_;
  std::vector<Slot> slots_, strays_;
  size_t routed_ = 0;
  std::vector<std::vector<Slot>> homes_;  // By leaf.
  std::vector<float> points_;
};

}  // namespace ecore::knn::kdtree

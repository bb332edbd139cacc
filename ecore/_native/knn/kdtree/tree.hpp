// One KD-tree over some of a store's keys, on one basis.
//
// A full leaf splits, a thin one is dissolved into the others, and one whose keys have left its
// grid is fitted again. Points are never stored: these steps derive them from the store's keys.
// Complexity: O(log n + dim) for a write, and O(leaf_keys dim) for each of those steps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "knn/kdtree/basis.hpp"
#include "knn/kdtree/leaves.hpp"
#include "knn/kdtree/nodes.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class Tree {
 public:
  // `tag` marks its leaves, which share a pool with another tree's.
  Tree(const KeyStore& store, Leaves& leaves, std::shared_ptr<const Basis> basis, uint8_t tag)
      : store_(store),
        shape_(leaves.shape()),
        leaves_(leaves),
        basis_(std::move(basis)),
        nodes_(shape_, leaves),
        tag_(tag),
        point_(shape_.stride) {}

  size_t size() const { return size_; }
  uint8_t tag() const { return tag_; }
  const Basis& basis() const { return *basis_; }
  const Nodes& nodes() const { return nodes_; }
  size_t nbytes() const {
    return basis_->nbytes() + nodes_.nbytes() + bytes_of(point_) + bytes_of(scratch_);
  }

  // Needs a slot that no tree holds.
  void insert(Slot slot) {
    basis_->place(store_.key(slot), point_.data(), scratch_);
    const Entry entry{slot, point_.data()};
    ++size_;
    if (nodes_.empty()) {
      const LeafId leaf = leaves_.create(tag_);
      nodes_.plant(leaf);
      return refit(leaf, entry);
    }
    const NodeId node = nodes_.route(entry.point);
    const LeafId leaf = nodes_[node].link;
    if (leaves_[leaf].count == shape_.leaf_keys || leaves_[leaf].stale()) return refit(leaf, entry);
    leaves_.append(leaf, entry);
    nodes_.include(node, entry.point);
  }

  // Needs a slot that this tree holds. If that leaves its leaf with fewer than `fewest` keys, they
  // are taken out too and added to `orphans`.
  void erase(Slot slot, size_t fewest, std::vector<Slot>& orphans) {
    const LeafId id = leaves_.place(slot).leaf;
    leaves_.erase(slot);
    --size_;
    const Leaf& leaf = leaves_[id];
    if (leaf.count >= (leaf.node == Nodes::kRoot ? 1 : fewest)) return;
    for (size_t i = 0; i < leaf.count; ++i) orphans.push_back(leaves_.slot(leaf, i));
    size_ -= leaf.count;
    nodes_.unlink(leaf.node);
    leaves_.destroy(id);
  }

  // The last key of a random leaf, which is the cheapest to erase.
  Slot last_of_any_leaf(Random& random) const {
    const Leaf& leaf = leaves_[nodes_.random_leaf(random)];
    return leaves_.slot(leaf, leaf.count - 1u);
  }

  Slot any_key(Random& random) const {
    const Leaf& leaf = leaves_[nodes_.random_leaf(random)];
    return leaves_.slot(leaf, random.below(leaf.count));
  }

 private:
  // Builds a leaf afresh with one more key, or two leaves if it was full.
  void refit(LeafId leaf, const Entry& added) {
    const size_t count = leaves_[leaf].count;
    std::vector<Entry> entries(count + 1, added);
    std::vector<float> points(count * shape_.stride);
    for (size_t i = 0; i < count; ++i) {
      entries[i] = {leaves_.slot(leaves_[leaf], i), &points[i * shape_.stride]};
      prefetch(store_.key(entries[i].slot));
    }
    for (size_t i = 0; i < count; ++i) {
      basis_->place(store_.key(entries[i].slot), &points[i * shape_.stride], scratch_);
    }
    leaves_.empty(leaf);
    if (count == shape_.leaf_keys) return split(leaf, entries);
    fill(leaf, entries.data(), entries.size());
    nodes_.fit_box(leaves_[leaf].node, entries.data(), entries.size());
  }

  // Cuts at the mean, which tends to fall between clusters, unless that would be lopsided.
  void split(LeafId leaf, std::vector<Entry>& entries) {
    Plane plane = through_mean_of_widest_axis(entries.data(), entries.size());
    const auto along = [axis = plane.axis](const Entry& entry) { return entry.point[axis]; };
    const auto cut = std::partition(entries.begin(), entries.end(),
                                    [&](const Entry& e) { return along(e) < plane.threshold; });
    const auto below = static_cast<size_t>(cut - entries.begin());
    const size_t middle =
        std::clamp(below, shape_.leaf_keys / 3, entries.size() - shape_.leaf_keys / 3);
    if (middle != below) {
      std::nth_element(entries.begin(), entries.begin() + middle, entries.end(),
                       [&](const Entry& a, const Entry& b) { return along(a) < along(b); });
      plane.threshold = along(entries[middle]);
    }
    const LeafId added = leaves_.create(tag_);
    fill(leaf, entries.data(), middle);
    fill(added, entries.data() + middle, entries.size() - middle);
    nodes_.split(leaves_[leaf].node, plane, added, entries, middle);
  }

  void fill(LeafId leaf, Entry* entries, size_t count) {
    if (basis_->rotates()) gather_into_blocks(entries, count);
    leaves_.fill(leaf, entries, count);
  }

  // Puts similar keys in the same block, since a scan can only drop whole blocks.
  void gather_into_blocks(Entry* entries, size_t count) const {
    if (count <= kBlockKeys) return;
    const size_t axis = through_mean_of_widest_axis(entries, count).axis;
    const size_t middle = round_up(count / 2, kBlockKeys);
    std::nth_element(entries, entries + middle, entries + count,
                     [&](const Entry& a, const Entry& b) { return a.point[axis] < b.point[axis]; });
    gather_into_blocks(entries, middle);
    gather_into_blocks(entries + middle, count - middle);
  }

  Plane through_mean_of_widest_axis(const Entry* entries, size_t size) const {
    const float* first = entries[0].point;
    const auto count = static_cast<double>(size);
    double sums[kBoxAxes] = {}, scatter[kBoxAxes] = {};
    for (size_t i = 0; i < size; ++i) {
      const Entry& entry = entries[i];
      for (size_t axis = 0; axis < kBoxAxes; ++axis) {
        const double offset = entry.point[axis] - first[axis];
        sums[axis] += offset;
        scatter[axis] += offset * offset;
      }
    }
    for (size_t axis = 0; axis < kBoxAxes; ++axis) scatter[axis] -= sums[axis] * sums[axis] / count;
    const auto axis = std::max_element(scatter, scatter + shape_.box_axes) - scatter;
    return {static_cast<uint32_t>(axis), static_cast<float>(first[axis] + sums[axis] / count)};
  }

  const KeyStore& store_;
  Shape shape_;
  Leaves& leaves_;
  std::shared_ptr<const Basis> basis_;
  Nodes nodes_;
  uint8_t tag_;
  size_t size_ = 0;
  std::vector<float> point_;
  std::vector<double> scratch_;
};

}  // namespace ecore::knn::kdtree

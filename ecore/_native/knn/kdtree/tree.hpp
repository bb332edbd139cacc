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
  const std::shared_ptr<const Basis>& shared_basis() const { return basis_; }
  size_t refits() const { return refits_; }  // How often a whole leaf has been encoded afresh.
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
      return refit(leaf, slot);
    }
    const NodeId node = nodes_.route(entry.point);
    const LeafId leaf = nodes_[node].link;
    if (leaves_[leaf].count == shape_.leaf_keys || leaves_[leaf].stale()) return refit(leaf, slot);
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
    drop(id);
  }

  void drop(LeafId leaf) {
    nodes_.unlink(leaves_[leaf].node);
    leaves_.destroy(leaf);
  }

  // Gives a new tree in a new pool its empty leaves, each the home of at most `most` of the sample.
  // Returns their number. Each must then be settled or dropped.
  size_t lay_out(const std::vector<Slot>& sample, size_t most) {
    std::vector<float> points;
    std::vector<Entry> entries = entries_of(sample.data(), sample.size(), points, true);
    const LeafId first = leaves_.create(tag_);
    nodes_.plant(first);
    return divide(first, entries.data(), entries.size(), most);
  }

  // Calls found(slot, the leaf that it belongs in) for each slot. Here and in settle(),
  // `points` is only room to work in.
  template <class Found>
  void route(const Slot* slots, size_t count, std::vector<float>& points, Found found) const {
    const std::vector<Entry> entries = entries_of(slots, count, points, true);
    const std::vector<NodeId> homes = nodes_.route_all(entries);
    for (size_t i = 0; i < count; ++i) found(slots[i], nodes_[homes[i]].link);
  }

  // Fills an empty leaf.
  void settle(LeafId leaf, const std::vector<Slot>& slots, std::vector<float>& points) {
    std::vector<Entry> entries = entries_of(slots.data(), slots.size(), points);
    leaves_.fill(leaf, entries.data(), entries.size());
    nodes_.fit_box(leaves_[leaf].node, entries.data(), entries.size());
    size_ += slots.size();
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
  std::vector<Entry> entries_of(const Slot* slots, size_t count, std::vector<float>& points,
                                bool only_front = false) const {
    constexpr size_t kAhead = 12;
    const size_t size = only_front ? kBoxAxes : shape_.stride;
    points.resize(std::max(points.size(), count * size));
    const auto key_of = [&](size_t i) {
      const float* later = store_.key(slots[std::min(i + kAhead, count - 1)]);
      for (size_t at = 0; at < shape_.dim; at += kCacheLine / sizeof(float))
        prefetch_far(later + at);
      return store_.key(slots[i]);
    };
    basis_->place_all(count, key_of, points.data(), only_front);
    std::vector<Entry> entries(count);
    for (size_t i = 0; i < count; ++i) entries[i] = {slots[i], &points[i * size]};
    return entries;
  }

  // Builds a leaf afresh with one more key, or two leaves if it was full.
  void refit(LeafId leaf, Slot added) {
    ++refits_;
    const size_t count = leaves_[leaf].count;
    std::vector<Slot> slots(count + 1, added);
    for (size_t i = 0; i < count; ++i) slots[i] = leaves_.slot(leaves_[leaf], i);
    std::vector<float> points;
    std::vector<Entry> entries = entries_of(slots.data(), slots.size(), points);
    leaves_.empty(leaf);
    if (count == shape_.leaf_keys) return split(leaf, entries);
    leaves_.fill(leaf, entries.data(), entries.size());
    nodes_.fit_box(leaves_[leaf].node, entries.data(), entries.size());
  }

  // Cuts at the mean, which tends to fall between clusters, unless that would leave fewer than
  // `fewest` on a side. Returns the plane, and how many entries now come before it.
  std::pair<Plane, size_t> cut(Entry* entries, size_t count, size_t fewest) const {
    Plane plane = through_mean_of_widest_axis(entries, count);
    const auto along = [axis = plane.axis](const Entry& entry) { return entry.point[axis]; };
    const auto is_below = [&](const Entry& entry) { return along(entry) < plane.threshold; };
    const auto below =
        static_cast<size_t>(std::partition(entries, entries + count, is_below) - entries);
    const size_t middle = std::clamp(below, fewest, count - fewest);
    if (middle != below) {
      std::nth_element(entries, entries + middle, entries + count,
                       [&](const Entry& a, const Entry& b) { return along(a) < along(b); });
      plane.threshold = along(entries[middle]);
    }
    return {plane, middle};
  }

  void split(LeafId leaf, std::vector<Entry>& entries) {
    const auto [plane, middle] = cut(entries.data(), entries.size(), shape_.leaf_keys / 3);
    const LeafId added = leaves_.create(tag_);
    leaves_.fill(leaf, entries.data(), middle);
    leaves_.fill(added, entries.data() + middle, entries.size() - middle);
    nodes_.split(leaves_[leaf].node, plane, added, entries.data(), entries.size(), middle);
  }

  // Splits an empty leaf again and again, and returns how many leaves it has become.
  size_t divide(LeafId leaf, Entry* entries, size_t count, size_t most) {
    if (count <= most) return 1;
    const auto [plane, middle] = cut(entries, count, count / 3);
    const LeafId added = leaves_.create(tag_);
    nodes_.split(leaves_[leaf].node, plane, added, entries, count, middle);
    const size_t below = divide(leaf, entries, middle, most);
    return below + divide(added, entries + middle, count - middle, most);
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
  size_t size_ = 0, refits_ = 0;
  std::vector<float> point_;
  std::vector<double> scratch_;
};

}  // namespace ecore::knn::kdtree

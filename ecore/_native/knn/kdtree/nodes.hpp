// The binary tree above a set of leaves: planes that route new keys, and boxes that prune searches.
//
// Layout: node 0 is the root, and siblings are adjacent. A box is `box_axes` lows, then as many
// highs. Searches rely on boxes alone, so a key on the wrong side of a plane is merely slow.
// Invariants: a node's box holds every point under it; every leaf knows its node; and no node is
// much higher than the logarithm of its leaves, even when keys arrive in order.
// Complexity: O(log leaves) for each change, plus rebalancing, which moves nodes but no keys.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "base/random.hpp"
#include "knn/kdtree/leaves.hpp"

namespace ecore::knn::kdtree {

struct Plane {
  uint32_t axis;
  float threshold;
};

struct Node {
  bool is_leaf() const { return leaf_count == 1; }

  uint32_t leaf_count;
  uint32_t link;  // The leaf, or the first child.
  NodeId parent;
  Plane plane;
};

class Nodes {
 public:
  static constexpr NodeId kRoot = 0;

  Nodes(const Shape& shape, Leaves& leaves) : axes_(shape.box_axes), leaves_(leaves) {}

  bool empty() const { return nodes_.empty(); }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  size_t nbytes() const { return bytes_of(nodes_) + bytes_of(boxes_) + bytes_of(free_pairs_); }

  // The squared distance from a point to a node's box, in float32.
  float gap(NodeId id, const float* point) const {
    const float* low = &boxes_[id * 2 * axes_];
    Float4 sum{};
    for (size_t axis = 0; axis < axes_; axis += 4) {
      const Float4 x = load4(point + axis);
      const Float4 offset = x - min4(max4(x, load4(low + axis)), load4(low + axes_ + axis));
      sum += offset * offset;
    }
    return sum4(sum);
  }

  // Asks the memory for what a search reads when it opens this node.
  void fetch_children(NodeId id) const {
    if (nodes_[id].is_leaf()) return;
    const NodeId first = nodes_[id].link;
    prefetch(&nodes_[first]);
    for (size_t at = 0; at < 4 * axes_; at += kCacheLine / sizeof(float))
      prefetch(&boxes_[first * 2 * axes_ + at]);
  }

  // The first node on the point's route that has at most this many leaves.
  NodeId route(const float* point, size_t most_leaves = 1) const {
    NodeId id = kRoot;
    while (nodes_[id].leaf_count > most_leaves) id = child_for(id, point);
    return id;
  }

  // Where each entry's route ends. They descend a level at a time, so none waits for the last.
  std::vector<NodeId> route_all(const std::vector<Entry>& entries) const {
    std::vector<NodeId> ids(entries.size(), kRoot);
    std::vector<uint32_t> going(nodes_[kRoot].is_leaf() ? 0 : entries.size());
    std::iota(going.begin(), going.end(), 0);
    while (!going.empty()) {
      size_t kept = 0;
      for (const uint32_t i : going) {
        ids[i] = child_for(ids[i], entries[i].point);
        going[kept] = i;
        kept += !nodes_[ids[i]].is_leaf();
      }
      going.resize(kept);
    }
    return ids;
  }

  LeafId random_leaf(Random& random) const {
    NodeId id = kRoot;
    for (uint64_t rank = random.below(nodes_[id].leaf_count); !nodes_[id].is_leaf();) {
      id = nodes_[id].link;
      if (rank >= nodes_[id].leaf_count) rank -= nodes_[id++].leaf_count;
    }
    return nodes_[id].link;
  }

  // Starts an empty tree with one leaf. fit_box() comes next.
  void plant(LeafId leaf) {
    nodes_.resize(2);  // Node 1 is never used: pairs start at even numbers.
    boxes_.resize(2 * 2 * axes_);
    make_leaf(kRoot, leaf);
  }

  // Widens the boxes from a node upwards, to hold the point.
  void include(NodeId id, const float* point) {
    for (; outside(id, point); id = nodes_[id].parent) {
      widen(box(id), point, point);
      if (id == kRoot) return;
    }
  }

  // Makes a leaf's box the smallest that holds these entries, and its ancestors' likewise.
  void fit_box(NodeId id, const Entry* entries, size_t count) {
    set_box(id, entries, count);
    refresh_above(id);
  }

  // Puts a new leaf beside an old one. The old one holds the entries before `middle`.
  void split(NodeId id, Plane plane, LeafId added, const Entry* entries, size_t count,
             size_t middle) {
    const LeafId kept = nodes_[id].link;
    const NodeId first = add_children(id, plane);
    make_leaf(first, kept);
    make_leaf(first + 1, added);
    set_box(first, entries, middle);
    fit_box(first + 1, entries + middle, count - middle);
    rebalance_above(first);
  }

  // Takes out a leaf's node. Its sibling takes their parent's place.
  void unlink(NodeId id) {
    if (id == kRoot) {
      nodes_.clear();
      free_pairs_.clear();
      return;
    }
    const NodeId parent = nodes_[id].parent, sibling = id ^ 1;
    free_pairs_.push_back(nodes_[parent].link);
    Node& heir = nodes_[parent];
    heir = {nodes_[sibling].leaf_count, nodes_[sibling].link, heir.parent, nodes_[sibling].plane};
    std::copy_n(box(sibling), 2 * axes_, box(parent));
    if (heir.is_leaf()) {
      leaves_[heir.link].node = parent;
    } else {
      nodes_[heir.link].parent = nodes_[heir.link + 1].parent = parent;
    }
    refresh_above(parent);
  }

 private:
  // A leaf between two places in the tree.
  struct Loose {
    LeafId leaf;
    float box[2 * kBoxAxes];
  };

  float* box(NodeId id) { return &boxes_[id * 2 * axes_]; }

  NodeId child_for(NodeId id, const float* point) const {
    const Node& node = nodes_[id];
    const float x = point[node.plane.axis];
    id = node.link + (x > node.plane.threshold);
    // Keys on the plane go to the lighter side, or equal keys would grow a chain.
    if (x == node.plane.threshold) id += nodes_[id + 1].leaf_count < nodes_[id].leaf_count;
    return id;
  }

  // gap() would call a point just outside the box inside, once its square underflows.
  bool outside(NodeId id, const float* point) {
    const float* low = box(id);
    bool beyond = false;
    for (size_t axis = 0; axis < axes_; ++axis) {
      beyond |= (point[axis] < low[axis]) | (point[axis] > low[axes_ + axis]);
    }
    return beyond;
  }

  void widen(float* box, const float* low, const float* high) const {
    for (size_t axis = 0; axis < axes_; axis += 4) {
      store4(box + axis, min4(load4(box + axis), load4(low + axis)));
      store4(box + axes_ + axis, max4(load4(box + axes_ + axis), load4(high + axis)));
    }
  }

  void set_box(NodeId id, const Entry* entries, size_t count) {
    std::copy_n(entries[0].point, axes_, box(id));
    std::copy_n(entries[0].point, axes_, box(id) + axes_);
    for (size_t i = 1; i < count; ++i) widen(box(id), entries[i].point, entries[i].point);
  }

  void make_leaf(NodeId id, LeafId leaf) {
    nodes_[id].leaf_count = 1;
    nodes_[id].link = leaf;
    leaves_[leaf].node = id;
  }

  NodeId add_children(NodeId parent, Plane plane) {
    if (free_pairs_.empty()) {
      free_pairs_.push_back(static_cast<NodeId>(nodes_.size()));
      nodes_.resize(nodes_.size() + 2);
      boxes_.resize(nodes_.size() * 2 * axes_);
    }
    const NodeId first = free_pairs_.back();
    free_pairs_.pop_back();
    nodes_[first].parent = nodes_[first + 1].parent = parent;
    nodes_[parent].link = first;
    nodes_[parent].plane = plane;
    return first;
  }

  // Derives an inner node's count and box from its children's.
  void refresh(NodeId id) {
    const NodeId first = nodes_[id].link;
    nodes_[id].leaf_count = nodes_[first].leaf_count + nodes_[first + 1].leaf_count;
    std::copy_n(box(first), 2 * axes_, box(id));
    widen(box(id), box(first + 1), box(first + 1) + axes_);
  }

  void refresh_above(NodeId id) {
    while (id != kRoot) refresh(id = nodes_[id].parent);
  }

  // Rebuilds the lowest ancestor that is too high for its leaves, as in a scapegoat tree.
  void rebalance_above(NodeId id) {
    for (int height = 1; id != kRoot; ++height) {
      id = nodes_[id].parent;
      if (height <= 8 || height <= 6 + 1.5 * std::log2(nodes_[id].leaf_count)) continue;
      std::vector<Loose> loose;
      loosen(id, loose);
      return rebuild(id, loose.data(), loose.size());
    }
  }

  void loosen(NodeId id, std::vector<Loose>& loose) {
    const Node node = nodes_[id];
    if (node.is_leaf()) {
      loose.push_back({node.link, {}});
      std::copy_n(box(id), 2 * axes_, loose.back().box);
      return;
    }
    free_pairs_.push_back(node.link);
    loosen(node.link, loose);
    loosen(node.link + 1, loose);
  }

  float centre(const Loose& leaf, size_t axis) const {
    return (leaf.box[axis] + leaf.box[axes_ + axis]) / 2;
  }

  uint32_t widest_axis(const Loose* loose, size_t count) const {
    float low[kBoxAxes], spread[kBoxAxes] = {};
    for (size_t axis = 0; axis < axes_; ++axis) {
      float high = low[axis] = centre(loose[0], axis);
      for (size_t i = 1; i < count; ++i) {
        low[axis] = std::min(low[axis], centre(loose[i], axis));
        high = std::max(high, centre(loose[i], axis));
      }
      spread[axis] = high - low[axis];
    }
    return static_cast<uint32_t>(std::max_element(spread, spread + axes_) - spread);
  }

  void rebuild(NodeId id, Loose* loose, size_t count) {
    if (count == 1) {
      make_leaf(id, loose->leaf);
      std::copy_n(loose->box, 2 * axes_, box(id));
      return;
    }
    const uint32_t axis = widest_axis(loose, count);
    const size_t middle = count / 2;
    std::nth_element(loose, loose + middle, loose + count, [&](const Loose& a, const Loose& b) {
      return centre(a, axis) < centre(b, axis);
    });
    const NodeId first = add_children(id, {axis, 0});
    rebuild(first, loose, middle);
    rebuild(first + 1, loose + middle, count - middle);
    nodes_[id].plane.threshold = (box(first)[axes_ + axis] + box(first + 1)[axis]) / 2;
    refresh(id);
  }

  size_t axes_;
  Leaves& leaves_;
  std::vector<Node> nodes_;
  std::vector<float> boxes_;
  std::vector<NodeId> free_pairs_;
};

}  // namespace ecore::knn::kdtree

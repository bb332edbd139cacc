// The order in which queries visit a tree's leaves. One thread uses one Search.
//
// A lone query walks the tree depth first, nearer child first. Wide keys make it visit more leaves
// than a cache holds, so a group of queries goes cell by cell instead, a cell being a subtree that
// fits the cache: each query first searches the cell it falls in, to get a good bound, and then
// each other cell is read once for all the queries that reach it. Threads share a lone query's
// cells in the same way. The order never changes an exact result.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "knn/kdtree/query.hpp"
#include "knn/kdtree/scan.hpp"
#include "knn/kdtree/sign_scan.hpp"
#include "knn/kdtree/tree.hpp"

namespace ecore::knn::kdtree {

class Search {
 public:
  static constexpr size_t kCellBytes = 256 << 10;

  // Adds the bytes of boxes, codes and keys that it reads to `tally`. It is for `count` queries.
  Search(const KeyStore& store, const Leaves& leaves, size_t count, size_t k,
         std::atomic<uint64_t>& tally)
      : store_(store),
        shape_(leaves.shape()),
        leaves_(leaves),
        k_(k),
        max_scored_(TooManyTies::limit(count, k, store.dim())),
        tally_(tally),
        scan_(store, leaves, k),
        sign_scan_(store, leaves, k) {
    stack_.reserve(64);
  }

  ~Search() {
    const size_t box_bytes = boxes_read_ * 2 * shape_.box_axes * sizeof(float);
    tally_.fetch_add(box_bytes + scan_.bytes_read() + sign_scan_.bytes_read(),
                     std::memory_order_relaxed);
  }

  void alone(const Tree& tree, Query& query) {
    query.enter(leaves_, tree, scratch_);
    stack_.push_back({Nodes::kRoot, 0});
    walk(tree.nodes(), query);
    finish(query);
  }

  // The queries must have the same plan.
  void together(const Tree& tree, Query* queries, size_t count) {
    const Nodes& nodes = tree.nodes();
    std::vector<Visitor> visitors(count);
    for (size_t i = 0; i < count; ++i) {
      queries[i].enter(leaves_, tree, scratch_);
      visitors[i] = {&queries[i], nodes.route(queries[i].point(), cell_leaves(queries[i]))};
    }
    std::sort(visitors.begin(), visitors.end(),
              [](const Visitor& a, const Visitor& b) { return a.home < b.home; });
    for (const Visitor& visitor : visitors) {
      stack_.push_back({visitor.home, 0});
      walk(nodes, *visitor.query);
    }
    scan_.finish();
    sweep(nodes, Nodes::kRoot, visitors.data(), visitors.data() + count);
    for (size_t i = 0; i < count; ++i) finish(queries[i]);
  }

  void with_threads(const Tree& tree, Query& query) {
    const Nodes& nodes = tree.nodes();
    query.enter(leaves_, tree, scratch_);
    const NodeId home = nodes.route(query.point(), cell_leaves(query));
    stack_.push_back({home, 0});
    walk(nodes, query);
    finish(query);

    std::vector<Pending> cells;
    collect(nodes, Nodes::kRoot, query, home, cells);
    std::sort(cells.begin(), cells.end(),
              [](const Pending& a, const Pending& b) { return a.gap > b.gap; });
    const size_t parts = std::min(num_threads(), cells.size() / kCellsPerThread);
    if (parts < 2) {
      stack_.assign(cells.begin(), cells.end());
      walk(nodes, query);
      return finish(query);
    }
    std::vector<Query> helpers(parts, query.helper(k_));
    parallel_for(parts, [&](size_t part) {
      Search search(store_, leaves_, 1, k_, tally_);
      for (size_t i = part; i < cells.size(); i += parts) search.stack_.push_back(cells[i]);
      search.walk(nodes, helpers[part]);
      search.finish(helpers[part]);
    });
    std::vector<double> distances(k_);
    std::vector<int64_t> slots(k_);
    for (Query& helper : helpers) {
      helper.nearest().drain(distances.data(), slots.data());
      for (size_t i = 0; i < k_ && slots[i] >= 0; ++i)
        query.nearest().offer(distances[i], slots[i]);
    }
  }

 private:
  static constexpr size_t kCellsPerThread = 8;
  static constexpr NodeId kNone = UINT32_MAX;

  struct Pending {
    NodeId node;
    float gap;
  };

  struct Visitor {
    Query* query;
    NodeId home;
    float gap = 0;  // To the node that the sweep has come to.
  };

  size_t cell_leaves(const Query& query) const {
    const size_t bytes = query.by_signs() ? shape_.sign_bytes : shape_.code_bytes;
    return std::max<size_t>(kCellBytes / (shape_.leaf_keys * 3 / 4 * bytes), 1);
  }

  void finish(Query& query) { query.by_signs() ? sign_scan_.finish(query) : scan_.finish(); }

  // Searches the subtrees on the stack. They are `cold` unless they have just been read. The last
  // few leaves wait for finish().
  void walk(const Nodes& nodes, Query& query, bool cold = true) {
    for (Pending leaf; (leaf = next_leaf(nodes, query, cold)).node != kNone;) {
      const LeafId id = nodes[leaf.node].link;
      query.by_signs() ? sign_scan_.add(query, id, leaf.gap) : scan_.add(query, id, leaf.gap, cold);
      if (scan_.keys_scored() + sign_scan_.keys_scored() > max_scored_) throw TooManyTies();
    }
  }

  Pending next_leaf(const Nodes& nodes, const Query& query, bool cold) {
    while (!stack_.empty()) {
      Pending near = stack_.back();
      stack_.pop_back();
      while (!query.excludes_box(near.gap)) {
        const Node& node = nodes[near.node];
        if (node.is_leaf()) return near;
        if (cold) {
          nodes.fetch_children(node.link);
          nodes.fetch_children(node.link + 1);
        }
        const float first = nodes.gap(node.link, query.point());
        const float second = nodes.gap(node.link + 1, query.point());
        boxes_read_ += 2;
        near = {node.link + (second < first), std::min(first, second)};
        stack_.push_back({near.node ^ 1, std::max(first, second)});
      }
    }
    return {kNone, 0};
  }

  // Takes the visitors through the cells under a node, and leaves them in another order.
  void sweep(const Nodes& nodes, NodeId id, Visitor* begin, Visitor* end) {
    for (Visitor* visitor = begin; visitor != end; ++visitor)
      visitor->gap = nodes.gap(id, visitor->query->point());
    end = std::partition(begin, end, [&](const Visitor& visitor) {
      return visitor.home != id && !visitor.query->excludes_box(visitor.gap);
    });
    if (begin == end) return;
    if (nodes[id].leaf_count > cell_leaves(*begin->query)) {
      sweep(nodes, nodes[id].link, begin, end);
      sweep(nodes, nodes[id].link + 1, begin, end);
      return;
    }
    for (const Visitor* visitor = begin; visitor != end; ++visitor) {
      stack_.push_back({id, visitor->gap});
      walk(nodes, *visitor->query, visitor == begin);
    }
  }

  void collect(const Nodes& nodes, NodeId id, const Query& query, NodeId home,
               std::vector<Pending>& cells) const {
    const float gap = nodes.gap(id, query.point());
    if (id == home || query.excludes_box(gap)) return;
    if (nodes[id].leaf_count <= cell_leaves(query)) return cells.push_back({id, gap});
    collect(nodes, nodes[id].link, query, home, cells);
    collect(nodes, nodes[id].link + 1, query, home, cells);
  }

  const KeyStore& store_;
  const Shape shape_;
  const Leaves& leaves_;
  const size_t k_, max_scored_;
  std::atomic<uint64_t>& tally_;
  size_t boxes_read_ = 0;
  LeafScan scan_;
  SignScan sign_scan_;
  std::vector<Pending> stack_;
  std::vector<double> scratch_;
};

}  // namespace ecore::knn::kdtree

// A sum, min or max tree behind one type, with the values that each accepts, for the bindings.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <variant>

#include "trees/segment_tree.hpp"

namespace ecore::trees {

class AnyTree {
  std::variant<SumTree, MinTree, MaxTree> tree_;

  bool sums() const { return std::holds_alternative<SumTree>(tree_); }

 public:
  template <class Tree>
  explicit AnyTree(Tree tree) : tree_(std::move(tree)) {}

  SumTree& sum() { return std::get<SumTree>(tree_); }

  size_t nbytes() const {
    return std::visit([](auto& tree) { return tree.nbytes(); }, tree_);
  }
  size_t extent() const {
    return std::visit([](auto& tree) { return tree.extent(); }, tree_);
  }
  double get(size_t leaf) const {
    return std::visit([=](auto& tree) { return tree.get(leaf); }, tree_);
  }
  double reduce(size_t begin, size_t end) const {
    return std::visit([=](auto& tree) { return tree.reduce(begin, end); }, tree_);
  }
  void clear() {
    std::visit([](auto& tree) { tree.clear(); }, tree_);
  }

  bool accepts(double value) const {
    return sums() ? value >= 0 && std::isfinite(value) : !std::isnan(value);
  }

  bool may_overflow(const double* values, size_t count) {
    return sums() && sum().may_overflow(values, count);
  }

  bool try_set(const int64_t* leaves, const double* values, size_t count) {
    if (sums()) return sum().try_set(leaves, values, count);
    std::visit([=](auto& tree) { tree.set(leaves, values, count); }, tree_);
    return true;
  }
};

inline AnyTree* new_tree(std::string_view operation, size_t capacity) {
  if (operation == "sum") return new AnyTree(SumTree(capacity));
  if (operation == "min") return new AnyTree(MinTree(capacity));
  if (operation == "max") return new AnyTree(MaxTree(capacity));
  throw std::invalid_argument("a tree's operation must be sum, min or max");
}

}  // namespace ecore::trees

// A sum, min or max tree behind one type, with the values that each accepts, for the bindings.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <variant>

#include "trees/segment_tree.hpp"

namespace ecore::trees {

class AnyTree {
  std::variant<SumTree, MinTree, MaxTree> tree_;

  bool sums() const { return std::holds_alternative<SumTree>(tree_); }

  static uint64_t bits_of(double value) {
    uint64_t bits;
    std::memcpy(&bits, &value, sizeof(bits));
    return bits;
  }

  static bool are_consecutive(const int64_t* leaves, size_t count) {
    if (leaves[count - 1] - leaves[0] != static_cast<int64_t>(count - 1)) return false;
    int64_t differences = 0;
    for (size_t i = 1; i < count; ++i) differences |= leaves[i] - leaves[i - 1] - 1;
    return differences == 0;
  }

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
  const double* leaves() const {
    return std::visit([](auto& tree) { return tree.leaves(); }, tree_);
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

  void get(const int64_t* leaves, double* values, size_t count) const {
    const auto gather = [=](auto& tree) {
      const size_t extent = tree.extent();
      const double* stored = tree.leaves();
      const double neutral = tree.get(extent);
      for (size_t i = 0; i < count; ++i) {
        values[i] = static_cast<size_t>(leaves[i]) < extent ? stored[leaves[i]] : neutral;
      }
    };
    std::visit(gather, tree_);
  }

  // Whether all the values are accepted, and are too small to overflow a sum. Nearly all are.
  bool are_ordinary(const double* values, size_t count) {
    constexpr double kQuarter = std::numeric_limits<double>::max() / 4;
    if (sums() && sum().root() > kQuarter) return false;
    // The bits of doubles rise with their size, and the compiler vectorises only integers here.
    const uint64_t limit = bits_of(sums() ? kQuarter / double(count + 1) : HUGE_VAL);
    const uint64_t kept = sums() ? UINT64_MAX : INT64_MAX;
    uint64_t signs = 0;
    for (size_t i = 0; i < count; ++i) {
      const uint64_t bits = bits_of(values[i]) & kept;
      signs |= bits | (limit - bits);
    }
    return signs >> 63 == 0;
  }

  bool accepts(double value) const {
    return sums() ? value >= 0 && std::isfinite(value) : !std::isnan(value);
  }

  bool try_set(const int64_t* leaves, const double* values, size_t count) {
    if (count > 1 && are_consecutive(leaves, count) && are_ordinary(values, count)) {
      std::visit([=](auto& tree) { tree.assign(leaves[0], values, count); }, tree_);
      return true;
    }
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

// One query in progress: its nearest keys so far, and the bounds that follow from them.
//
// Every test that discards a key unseen is here, with its allowance for rounding. Each compares
// with `reach`: any key that could still enter the result, even on a tie, has its stored point
// within `reach` of the query's point, with a relative 2^-15 to spare for float32 arithmetic.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "knn/filter.hpp"
#include "knn/kdtree/basis.hpp"
#include "knn/nearest.hpp"

namespace ecore::knn::kdtree {

class Query {
 public:
  const float* key() const { return key_; }
  const float* point() const { return point_.data(); }
  Nearest& nearest() { return nearest_; }
  const Filter& filter() const { return filter_; }
  bool bounded() const { return reach_ < kInfinity; }

  void start(const float* key, size_t k, const Filter& filter) {
    key_ = key;
    filter_ = filter;
    nearest_.reset(k);
    ceiling_ = filter.ceiling;
  }

  // Turns to a tree with this basis, keeping the keys found so far.
  void enter(const Shape& shape, const Basis& basis, std::vector<double>& scratch) {
    point_.resize(shape.stride);
    basis.place(key_, point_.data(), scratch);
    // Both points are off by a share of their lengths. A key at distance d has a length of at most
    // the query's plus d, so the points are at most d + error * (2 * length + d) apart.
    const double error = basis.relative_error();
    double squared_length = 0;
    if (basis.rotates()) squared_length = dot(scratch.data(), scratch.data(), shape.stride);
    stretch_ = (1 + error) * (1 + kSpare);
    slack_ = 2 * error * std::sqrt(squared_length) * (1 + kSpare) + kUnderflow;
    tighten();
  }

  // A copy for another thread: it has this one's bounds, and none of its keys.
  Query helper(size_t k) const {
    Query copy = *this;
    copy.ceiling_ = std::min(nearest_.bound(), ceiling_);
    copy.nearest_.reset(k);
    return copy;
  }

  // Call it after offering keys to nearest().
  void tighten() {
    reach_ = std::sqrt(std::min(nearest_.bound(), ceiling_)) * stretch_ + slack_;
    const auto reach = static_cast<float>(reach_);
    squared_reach_ = reach * reach + kSquaredUnderflow;
  }

  // `gap` is a squared distance to a box. If it overflowed, so would any larger squared reach.
  bool excludes_box(float gap) const { return gap > squared_reach_; }

  // `rough` is a float32 squared distance between the keys themselves, over `size` coordinates.
  bool excludes_roughly(float rough, size_t size) const {
    const double error = static_cast<double>(size + 64) * 0x1p-24;
    const double bound = std::min(nearest_.bound(), ceiling_);
    return std::min(rough, std::numeric_limits<float>::max()) >
           bound * (1 + error) + kSquaredUnderflow;
  }

  bool excludes_ball(double squared_distance, double radius) const {
    return std::sqrt(squared_distance) > (radius + reach_) * (1 + kSpare);
  }

  // The most steps of a grid that can lie between this query's codes and those of a key within
  // reach, if rounding moved the two by `error` steps in all.
  double steps_within_reach(float scale, double error) const { return reach_ * scale + error; }

 private:
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static constexpr double kSpare = 0x1p-15;
  static constexpr double kUnderflow = 0x1p-110;
  static constexpr float kSquaredUnderflow = 0x1p-120f;

  const float* key_ = nullptr;
  std::vector<float> point_;
  Filter filter_;
  Nearest nearest_;
  double ceiling_ = kInfinity;  // The filter's, or less if k nearer keys are known elsewhere.
  double stretch_ = 1, slack_ = 0;
  double reach_ = kInfinity;
  float squared_reach_ = 0;
};

}  // namespace ecore::knn::kdtree

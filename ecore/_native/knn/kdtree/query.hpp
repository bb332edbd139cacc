// One query in progress: its nearest keys so far, and the bounds that follow from them.
//
// Every test that discards a key unseen is here, with its allowance for rounding. Each compares
// with `reach`: any key that could still enter the result, even on a tie, has its stored point
// within `reach` of the query's point, with a relative 2^-15 to spare for float32 arithmetic.
// A plan other than kExact shrinks that reach, and so may lose a neighbour.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "knn/filter.hpp"
#include "knn/kdtree/leaves.hpp"
#include "knn/kdtree/plan.hpp"
#include "knn/kdtree/tree.hpp"
#include "knn/nearest.hpp"

namespace ecore::knn::kdtree {

// A key that sign codes could not rule out.
struct Suspect {
  bool operator<(const Suspect& other) const { return lower < other.lower; }

  float lower;  // Its estimate, less the margin.
  const Slot* slot;
};

class Query {
 public:
  const float* key() const { return key_; }
  const float* point() const { return point_.data(); }
  Nearest& nearest() { return nearest_; }
  const Filter& filter() const { return filter_; }
  double reach() const { return reach_; }
  float squared_reach() const { return squared_reach_; }
  double reach_after(size_t stages) const { return reach_at(check_after(stages)); }
  // The squared distance to the box of the leaf that it falls in, or 0 under kExact.
  float home_gap() const { return home_gap_; }

  bool by_signs() const { return plan_->by_signs; }
  float margin() const { return plan_->most[kSignCheck]; }
  const SignQuery& signs() const { return signs_; }
  std::vector<Suspect>& suspects() { return suspects_; }

  // Whether its reach comes from k keys that have been found, and not just from a filter.
  bool bounded() const { return nearest_.full() || inherits_bound_; }

  // Counts one more leaf, and returns how many it had been to.
  size_t count_leaf() { return leaves_++; }

  void start(const float* key, size_t k, const Filter& filter, const Plan& plan) {
    plan_ = &plan;
    key_ = key;
    filter_ = filter;
    nearest_.reset(k);
    leaves_ = 0;
    home_gap_ = 0;
    ceiling_ = filter.ceiling;
  }

  // Turns to a tree that has keys, keeping those found so far.
  void enter(const Leaves& leaves, const Tree& tree, std::vector<double>& scratch) {
    const Basis& basis = tree.basis();
    const Shape& shape = leaves.shape();
    point_.resize(shape.stride);
    basis.place(key_, point_.data(), scratch);
    if (by_signs()) signs_.start(leaves.mixer(), point(), shape.stride);
    if (plan_ != &kExact) home_gap_ = tree.nodes().gap(tree.nodes().route(point()), point());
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
    copy.inherits_bound_ = bounded();
    copy.nearest_.reset(k);
    return copy;
  }

  // Call it after offering keys to nearest().
  void tighten() {
    reach_ = std::sqrt(std::min(nearest_.bound(), ceiling_)) * stretch_ + slack_;
    const auto reach = static_cast<float>(reach_);
    squared_reach_ = reach * reach + kSquaredUnderflow;
    const auto box_reach = static_cast<float>(reach_at(kBoxCheck));
    const float share = plan_->most[kBoxCheck];
    const float squared = box_reach * box_reach + (1 - share * share) * home_gap_;
    squared_box_reach_ = std::min(squared_reach_, squared + kSquaredUnderflow);
  }

  // `gap` is a squared distance to a box. If it overflowed, so would any larger squared reach.
  bool excludes_box(float gap) const { return gap > squared_box_reach_; }

  // `squared` is a float32 sum over some of a key's axes, of which there are at most 8192.
  bool excludes_rough(float squared) const { return squared * (1 - 0x1p-10f) > squared_reach_; }

 private:
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static constexpr double kSpare = 0x1p-15;
  static constexpr double kUnderflow = 0x1p-110;
  static constexpr float kSquaredUnderflow = 0x1p-120f;

  // The allowance for rounding is never shrunk, so that a key equal to the query always passes.
  double reach_at(size_t check) const {
    const double share = std::max(plan_->most[check], 0x1p-10f);
    return reach_ * share + slack_ * (1 - share);
  }

  const float* key_ = nullptr;
  const Plan* plan_ = &kExact;
  SignQuery signs_;
  std::vector<Suspect> suspects_;
  std::vector<float> point_;
  Filter filter_;
  Nearest nearest_;
  double ceiling_ = kInfinity;  // The filter's, or less if k nearer keys are known elsewhere.
  bool inherits_bound_ = false;
  size_t leaves_ = 0;
  double stretch_ = 1, slack_ = 0;
  double reach_ = kInfinity;
  float squared_reach_ = 0, squared_box_reach_ = 0, home_gap_ = 0;
};

}  // namespace ecore::knn::kdtree

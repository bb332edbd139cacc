// Finds the axes that suit some keys, a step at a time, so that no write waits for all of it.
//
// The keys are only pointed to until a step copies them. One that is overwritten meanwhile is as
// good a sample as the one that it replaced.
// Complexity: a step takes about a million multiplications, or a few for each of 32 x 32 axes.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "knn/kdtree/sample.hpp"

namespace ecore::knn::kdtree {

class Review {
 public:
  // A rotation must bring this many times the variance to the front to be worth its cost.
  static constexpr double kWorthwhileGain = 1.25;

  // `present` is the basis in use, and `keys` has Sample::size_for() keys, of distinct slots.
  Review(const Shape& shape, std::vector<const float*> keys, std::shared_ptr<const Basis> present)
      : present_(std::move(present)), best_(std::make_shared<Basis>(shape)) {
    if (shape.dim > kBoxAxes) sample_ = std::make_unique<Sample>(shape, std::move(keys));
  }

  bool done() const { return !sample_; }
  size_t nbytes() const { return sample_ ? sample_->nbytes() : 0; }

  // Once it is done: the best axes, and how many times better they are than the present ones.
  const std::shared_ptr<const Basis>& best() const { return best_; }
  double gain() const { return gain_; }

  void take_step(SharedBasis& shared) {
    if (!sample_->is_fitted()) return sample_->take_step();
    if (!fitted_) {
      fitted_ = std::make_shared<const Basis>(sample_->fit());
    } else if (fitted_score_ < 0) {
      fitted_score_ = sample_->score(*fitted_);
    } else if (best_score_ < 0) {
      choose(shared);
    } else {
      gain_ = best_score_ / std::max(sample_->score(*present_), 1e-300);
      sample_.reset();
    }
  }

 private:
  // The shared basis is used if it has this share of a freshly fitted one's score.
  static constexpr double kAsGood = 0.98;

  void choose(SharedBasis& shared) {
    best_score_ = sample_->score(*best_);
    if (fitted_score_ <= kWorthwhileGain * best_score_) return;
    best_ = shared.get();
    const bool is_near = best_ && sample_->is_near(*best_);
    if (is_near && (best_score_ = sample_->score(*best_)) >= kAsGood * fitted_score_) return;
    shared.set(best_ = fitted_);
    best_score_ = fitted_score_;
  }

  std::unique_ptr<Sample> sample_;
  std::shared_ptr<const Basis> present_, best_, fitted_;
  double fitted_score_ = -1, best_score_ = -1, gain_ = 1;
};

}  // namespace ecore::knn::kdtree

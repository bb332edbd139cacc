// A sample of keys, from which a basis is fitted and by which it is judged.
//
// Layout: float64 rows about their centre. The last rows are kept out of the fit, so that a basis
// gets no credit for fitting noise. Outliers are pulled in first, or one would own the centre.
// Complexity: O(rows dim 32) for each of a fixed number of iterations, in short steps.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "knn/kdtree/basis.hpp"

namespace ecore::knn::kdtree {

class Sample {
 public:
  // How many keys to draw from this many, so that a fit takes milliseconds.
  static size_t size_for(const Shape& shape, size_t keys) {
    return kHeldOut + std::clamp<size_t>(std::min(keys / 8, (1 << 18) / shape.dim), 256, 2048);
  }

  Sample(const Shape& shape, std::vector<const float*> keys)
      : shape_(shape), keys_(std::move(keys)), count_(keys_.size()), centre_(shape.dim) {
    rows_.reserve(count_ * shape.stride);
  }

  size_t nbytes() const { return (rows_.size() + axes_.size() + columns_.size()) * sizeof(double); }

  // All that follows take_step() needs this.
  bool is_fitted() const { return iterations_ == kIterations; }

  // Reads the keys, and then finds their principal axes by orthogonal iteration from some of them.
  void take_step() {
    if (centred_axes_ < shape_.dim) return find_medians();
    if (rows_.size() < count_ * shape_.stride) return read_keys();
    if (axes_.empty()) {
      pull_in_outliers();
      centre_on_mean();
      return axes_.assign(rows_.begin(), rows_.begin() + kAxes * shape_.stride);
    }
    if (columns_.empty()) {
      columns_ = axes_of(normals_for(axes_));
      return std::fill(axes_.begin(), axes_.end(), 0.0);
    }
    multiply_by_covariance();
    if ((multiplied_ += kStep) + kStep <= count_ - kHeldOut) return;
    columns_.clear();
    multiplied_ = 0;
    ++iterations_;
  }

  // The variance that a basis brings to the axes which boxes bound, in no particular unit.
  double score(const Basis& basis) const {
    std::vector<double> x(shape_.stride);
    double total = 0;
    for (size_t i = count_ - kHeldOut; i < count_; ++i) {
      std::copy_n(&rows_[i * shape_.stride], shape_.stride, x.begin());
      basis.turn(x.data());
      total += dot(x.data(), x.data(), kBoxAxes);
    }
    return total;
  }

  // Whether a rotation is centred near these keys. Points are rounded by a share of their distance
  // from its centre, so a far one blurs them, however well its axes suit.
  bool is_near(const Basis& basis) const {
    double apart = 0;
    for (size_t axis = 0; axis < shape_.dim; ++axis) {
      const double offset = basis.centre()[axis] - centre_[axis];
      apart += offset * offset;
    }
    const double variance =
        dot(rows_.data(), rows_.data(), rows_.size()) / static_cast<double>(count_);
    return apart <= kMaxDeviationsApart * kMaxDeviationsApart * variance;
  }

  Basis fit() const { return Basis(shape_, centre_, normals_for(axes_)); }

 private:
  static constexpr size_t kAxes = Basis::kAxes;
  static constexpr size_t kHeldOut = 256;
  static constexpr size_t kIterations = 6;
  static constexpr size_t kStep = 32;  // Rows or axes. So few rows stay in the cache.
  static constexpr double kMaxDeviationsApart = 16;

  double* row(size_t i) { return &rows_[i * shape_.stride]; }

  static double median(std::vector<double> values) {
    std::nth_element(values.begin(), values.begin() + values.size() / 2, values.end());
    return values[values.size() / 2];
  }

  void find_medians() {
    std::vector<double> column(127);
    for (size_t left = kStep; left > 0 && centred_axes_ < shape_.dim; --left, ++centred_axes_) {
      for (size_t i = 0; i < column.size(); ++i) column[i] = keys_[i][centred_axes_];
      centre_[centred_axes_] = median(column);
    }
  }

  void read_keys() {
    const size_t first = rows_.size() / shape_.stride, end = std::min(first + 2 * kStep, count_);
    rows_.resize(end * shape_.stride);
    for (size_t i = first; i < end; ++i) {
      for (size_t axis = 0; axis < shape_.dim; ++axis)
        row(i)[axis] = keys_[i][axis] - centre_[axis];
    }
  }

  void pull_in_outliers() {
    std::vector<double> lengths(count_);
    for (size_t i = 0; i < count_; ++i) lengths[i] = std::sqrt(dot(row(i), row(i), shape_.stride));
    const double longest = 4 * median(lengths);
    for (size_t i = 0; i < count_; ++i) {
      if (lengths[i] <= longest) continue;
      for (size_t axis = 0; axis < shape_.dim; ++axis) row(i)[axis] *= longest / lengths[i];
    }
  }

  void centre_on_mean() {
    const std::vector<double> weights(count_, 1.0 / static_cast<double>(count_));
    std::vector<double> mean(shape_.stride);
    kernels().combine(weights.data(), rows_.data(), count_, shape_.stride, mean.data());
    for (size_t i = 0; i < count_; ++i) {
      for (size_t axis = 0; axis < shape_.dim; ++axis) row(i)[axis] -= mean[axis];
    }
    for (size_t axis = 0; axis < shape_.dim; ++axis) centre_[axis] += mean[axis];
  }

  // Householder's QR: the reflections that take the span of the first j vectors to the first j
  // coordinates. A vector that adds nothing to that span gets no reflection.
  std::vector<double> normals_for(std::vector<double> vectors) const {
    const size_t stride = shape_.stride;
    for (size_t j = 0; j < kAxes; ++j) {
      double* normal = &vectors[j * stride];
      for (size_t i = 0; i < j; ++i) reflect(&vectors[i * stride], normal, stride);
      std::fill_n(normal, j, 0.0);
      normal[j] += std::copysign(std::sqrt(dot(normal, normal, stride)), normal[j]);
      const double length = std::sqrt(dot(normal, normal, stride));
      const double factor = length > 1e-140 ? 1 / length : 0;
      for (size_t axis = 0; axis < stride; ++axis) normal[axis] *= factor;
    }
    return vectors;
  }

  // The leading axes under these reflections, as the columns of a (stride, kAxes) matrix.
  std::vector<double> axes_of(const std::vector<double>& normals) const {
    const size_t stride = shape_.stride;
    std::vector<double> columns(stride * kAxes), x;
    for (size_t j = 0; j < kAxes; ++j) {
      x.assign(stride, 0.0);
      x[j] = 1;
      for (size_t i = j + 1; i-- > 0;) reflect(&normals[i * stride], x.data(), stride);
      for (size_t axis = 0; axis < stride; ++axis) columns[axis * kAxes + j] = x[axis];
    }
    return columns;
  }

  // Adds the next rows' share of the covariance times `columns_` to `axes_`.
  void multiply_by_covariance() {
    const size_t stride = shape_.stride;
    const double* rows = row(multiplied_);
    double along[kStep * kAxes] = {}, weights[kAxes * kStep];
    add_product(rows, columns_.data(), kStep, stride, kAxes, along);
    for (size_t j = 0; j < kAxes; ++j) {
      for (size_t i = 0; i < kStep; ++i) weights[j * kStep + i] = along[i * kAxes + j];
    }
    add_product(weights, rows, kAxes, kStep, stride, axes_.data());
  }

  // Adds (count, inner) `left` times (inner, columns) `right` to `out`.
  static void add_product(const double* left, const double* right, size_t count, size_t inner,
                          size_t columns, double* out) {
    size_t i = 0;
    for (; i + kCombinedAtOnce <= count; i += kCombinedAtOnce)
      kernels().combine_several(left + i * inner, inner, right, inner, columns, out + i * columns);
    for (; i < count; ++i)
      kernels().combine(left + i * inner, right, inner, columns, out + i * columns);
  }

  Shape shape_;
  std::vector<const float*> keys_;
  size_t count_;
  std::vector<double> centre_, rows_;
  std::vector<double> axes_;     // (kAxes, stride): the latest guess, or the next as it is summed.
  std::vector<double> columns_;  // The latest guess made orthogonal, during an iteration.
  size_t centred_axes_ = 0, multiplied_ = 0, iterations_ = 0;
};

}  // namespace ecore::knn::kdtree

// The axes that a tree works on: the keys' own, or a rotation onto their principal axes.
//
// The rotation is a product of at most 32 Householder reflections. That is orthogonal however
// badly it was fitted, so exactness never rests on the fit, and it costs O(32 dim) a key, not
// O(dim^2). It brings 32 axes to the front and leaves the rest in no order.
// Layout: point = x - sum_j (x . w_j) v_j, where x = key - centre, v_j is the j-th unit normal, and
// w_j is 2 v_j carried back through the reflections before it. All is float64 until the last step.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "base/paged_array.hpp"
#include "knn/kdtree/kernels.hpp"
#include "knn/vectors.hpp"

namespace ecore::knn::kdtree {

inline double dot(const double* a, const double* b, size_t size) {
  double lanes[4] = {};
  for (size_t i = 0; i < size; i += 4) {
    for (size_t lane = 0; lane < 4; ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

// Mirrors x in the plane with this normal, whose length is 1, or 0 for no change.
inline void reflect(const double* normal, double* x, size_t size) {
  const double twice = 2 * dot(normal, x, size);
  for (size_t i = 0; i < size; ++i) x[i] -= twice * normal[i];
}

class Basis {
 public:
  static constexpr size_t kAxes = 32;

  // The keys' own axes.
  explicit Basis(const Shape& shape) : shape_(shape) {}

  // `normals` is (kAxes, stride), and `centre` has `dim` coordinates.
  Basis(const Shape& shape, std::vector<double> centre, const std::vector<double>& normals)
      : shape_(shape),
        centre_(std::move(centre)),
        normals_(zeros<double>(normals.size())),
        readers_(zeros<double>(shape.dim * kAxes)),
        front_(zeros<float>(shape.dim * kBoxAxes)) {
    std::copy(normals.begin(), normals.end(), normals_.begin());
    const size_t stride = shape.stride;
    std::vector<double> reader(stride);
    for (size_t j = 0; j < kAxes; ++j) {
      std::copy_n(&normals_[j * stride], stride, reader.begin());
      for (size_t i = j; i-- > 0;) reflect(&normals_[i * stride], reader.data(), stride);
      for (size_t axis = 0; axis < shape.dim; ++axis)
        readers_[axis * kAxes + j] = -2 * reader[axis];
    }
    for (size_t axis = 0; axis < shape.dim; ++axis) {
      double row[kBoxAxes] = {};
      if (axis < kBoxAxes) row[axis] = 1;
      for (size_t j = 0; j < kAxes; ++j) {
        for (size_t i = 0; i < kBoxAxes; ++i)
          row[i] += readers_[axis * kAxes + j] * normals_[j * stride + i];
      }
      std::copy_n(row, kBoxAxes, &front_[axis * kBoxAxes]);
    }
  }

  bool rotates() const { return !normals_.empty(); }
  const std::vector<double>& centre() const { return centre_; }  // Empty unless it rotates.

  size_t nbytes() const {
    return centre_.size() * sizeof(double) + normals_.nbytes() + readers_.nbytes() +
           front_.nbytes();
  }

  // Turns a direction of `stride` numbers in place.
  void turn(double* x) const {
    if (!rotates()) return;
    double weights[kAxes] = {};
    const auto combine = kernels().combine;
    combine(x, readers_.data(), shape_.dim, kAxes, weights);
    combine(weights, normals_.data(), kAxes, shape_.stride, x);
  }

  // Writes the key's point: `stride` floats.
  void place(const float* key, float* point, std::vector<double>& scratch) const {
    if (!rotates()) {
      std::fill_n(point + shape_.stride - kStageAxes, kStageAxes, 0.0f);
      std::copy_n(key, shape_.dim, point);
      return;
    }
    scratch.resize(shape_.stride);
    centre_into(key, scratch.data());
    turn(scratch.data());
    for (size_t i = 0; i < shape_.stride; ++i) point[i] = static_cast<float>(scratch[i]);
  }

  // Writes the points of `count` keys, which key_of(i) gives in turn. With `only_front`, a point is
  // just its first kBoxAxes floats, and only good enough to route by.
  template <class KeyOf>
  void place_all(size_t count, KeyOf key_of, float* points, bool only_front) const {
    const size_t stride = shape_.stride, size = only_front ? kBoxAxes : stride;
    if (!rotates()) {
      for (size_t i = 0; i < count; ++i, points += size) {
        std::fill_n(points + size - kStageAxes, kStageAxes, 0.0f);
        std::copy_n(key_of(i), std::min(shape_.dim, size), points);
      }
      return;
    }
    if (only_front) return place_fronts(count, key_of, points);
    const auto combine = kernels().combine_several;
    std::vector<double> x(kCombinedAtOnce * stride);
    with_vectors([&](auto) ECORE_VECTORISED {
      for (size_t first = 0; first < count; first += kCombinedAtOnce) {
        const size_t some = std::min(kCombinedAtOnce, count - first);
        for (size_t i = 0; i < some; ++i) centre_into(key_of(first + i), &x[i * stride]);
        double sums[kCombinedAtOnce * kAxes] = {};
        combine(x.data(), stride, readers_.data(), shape_.dim, kAxes, sums);
        combine(sums, kAxes, normals_.data(), kAxes, stride, x.data());
        for (size_t i = 0; i < some * stride; ++i)
          points[first * stride + i] = static_cast<float>(x[i]);
      }
    });
  }

  // A point is at most this share of its length from where an exact rotation would put it, apart
  // from underflow. Rounding to float32 gives 2^-24. The float64 work gives under 2^-53 dim for
  // each of the 32 x 32 reflections behind the w_j, times a small constant for which 8 is ample.
  double relative_error() const {
    return rotates() ? 0x1p-23 + 0x1p-40 * static_cast<double>(shape_.stride) : 0;
  }

 private:
  template <class KeyOf>
  void place_fronts(size_t count, KeyOf key_of, float* points) const {
    constexpr size_t kSums = 8;  // So many vectors of sums keep the adders busy.
    const size_t dim = shape_.dim;
    const std::vector<float> centre(centre_.begin(), centre_.end());
    std::vector<float> x(kSums * dim);
    with_vectors([&](auto level) ECORE_VECTORISED {
      using Floats = Vector<decltype(level), float>;
      constexpr size_t kVectors = kBoxAxes * sizeof(float) / sizeof(Floats),
                       kKeys = kSums / kVectors;
      const auto* front = reinterpret_cast<const Floats*>(front_.data());
      for (size_t first = 0; first < count; first += kKeys) {
        const size_t some = std::min(kKeys, count - first);
        for (size_t i = 0; i < some; ++i) {
          const float* key = key_of(first + i);
          for (size_t axis = 0; axis < dim; ++axis) x[i * dim + axis] = key[axis] - centre[axis];
        }
        Floats sums[kKeys][kVectors] = {};
        for (size_t axis = 0; axis < dim; ++axis) {
          for (size_t i = 0; i < kKeys; ++i) {
            for (size_t v = 0; v < kVectors; ++v)
              sums[i][v] += front[axis * kVectors + v] * x[i * dim + axis];
          }
        }
        std::memcpy(points + first * kBoxAxes, sums, some * sizeof sums[0]);
      }
    });
  }

  template <class T>
  static PagedArray<T> zeros(size_t size) {
    PagedArray<T> array(size);
    array.grow(size);
    return array;
  }

  ECORE_INLINE void centre_into(const float* key, double* x) const {
    std::fill(x + shape_.dim, x + shape_.stride, 0.0);
    for (size_t i = 0; i < shape_.dim; ++i) x[i] = key[i] - centre_[i];
  }

  Shape shape_;
  std::vector<double> centre_;
  // These start on a cache line, so that no vector load spans two.
  PagedArray<double> normals_;  // (kAxes, stride): the v_j.
  PagedArray<double> readers_;  // (dim, kAxes): the -w_j, as columns.
  PagedArray<float> front_;     // (dim, kBoxAxes): the leading axes, as columns.
};

// The latest basis that any of a memory's tables has fitted. A read of all the tables fetches each
// one's rotation from main memory, unless they use the same.
class SharedBasis {
 public:
  std::shared_ptr<const Basis> get() const {
    const std::lock_guard<std::mutex> guard(mutex_);
    return basis_;
  }

  void set(std::shared_ptr<const Basis> basis) {
    const std::lock_guard<std::mutex> guard(mutex_);
    basis_ = std::move(basis);
  }

 private:
  mutable std::mutex mutex_;  // A search may complete a tree, and tables are searched on threads.
  std::shared_ptr<const Basis> basis_;
};

}  // namespace ecore::knn::kdtree

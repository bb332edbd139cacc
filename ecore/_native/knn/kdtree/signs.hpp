// Codes of one bit an axis, which estimate a distance rather than bound it. The estimator is that
// of RaBitQ (Gao and Long, 2024).
//
// Points are first mixed, by a fixed rotation that spreads their length evenly over the axes. A key
// at r from its leaf's centre c then keeps the signs s of r, and stands for c + s |r|^2 / (s . r):
//
//   |q - key|^2 is about |q - c|^2 + base - slope (s . q)
//
// The error is about 0.6 slope |q - c|. A search allows for `margin` times slope |q - c|.
// Complexity: O(dim log dim) to mix a point, and O(dim) for the rest.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "base/random.hpp"
#include "knn/kdtree/float4.hpp"
#include "knn/kdtree/kernels.hpp"

namespace ecore::knn::kdtree {

// Random changes of sign and Hadamard transforms, in turns. A transform takes a power of two of the
// axes: the first ones, then the last, and the first again.
class Mixer {
 public:
  explicit Mixer(const Shape& shape) : stride_(shape.stride) {
    if (shape.sign_rows == 0) return;
    while (2 * length_ <= stride_) length_ *= 2;
    const float size = 1 / std::sqrt(static_cast<float>(length_));
    Random random;
    factors_.resize((length_ == stride_ ? 1 : 3) * length_);
    for (float& factor : factors_) factor = random.below(2) ? size : -size;
  }

  void mix(float* point) const {
    for (size_t round = 0; round * length_ < factors_.size(); ++round) {
      transform(point + round % 2 * (stride_ - length_), &factors_[round * length_]);
    }
  }

 private:
  void transform(float* x, const float* factors) const {
    for (size_t i = 0; i < length_; i += 4) {
      Float4 v = load4(x + i) * load4(factors + i);
      v = Float4{v[1], v[0], v[3], v[2]} + v * Float4{1, -1, 1, -1};
      store4(x + i, Float4{v[2], v[3], v[0], v[1]} + v * Float4{1, 1, -1, -1});
    }
    for (size_t half = 4; half < length_; half *= 2) {
      for (float* low = x; low < x + length_; low += 2 * half) {
        for (size_t i = 0; i < half; i += 4) {
          const Float4 a = load4(low + i), b = load4(low + half + i);
          store4(low + i, a + b);
          store4(low + half + i, a - b);
        }
      }
    }
  }

  size_t stride_, length_ = 1;
  std::vector<float> factors_;
};

// The offset from a leaf's centre to a point, both mixed.
struct Residual {
  Residual(const float* point, const float* centre, size_t stride) {
    Float4 squares[4] = {}, sizes[4] = {};
    for (size_t first = 0; first < stride; first += 16) {
      for (size_t i = 0; i < 4; ++i) {
        const Float4 offset = load4(point + first + 4 * i) - load4(centre + first + 4 * i);
        squares[i] += offset * offset;
        sizes[i] += max4(offset, -offset);
      }
    }
    squared = sum4((squares[0] + squares[1]) + (squares[2] + squares[3]));
    const float size = sum4((sizes[0] + sizes[1]) + (sizes[2] + sizes[3]));
    slope = size > 0 ? squared / size * 2 : 0;
  }

  float squared, slope;
};

inline void encode_signs(const float* point, const float* centre, size_t stride, SignSheet sheet,
                         size_t key) {
  uint8_t* column = sheet.column(key);
  Float4 along[2] = {};
  for (size_t axis = 0; axis < stride; axis += 8, column += kSheetKeys) {
    uint32_t bits = 0;
    for (size_t i = 0; i < 2; ++i) {
      const Float4 middle = load4(centre + axis + 4 * i);
      const Int4 above = load4(point + axis + 4 * i) > middle;
      along[i] += above ? middle : -middle;
      bits |= bits4(above) << 4 * i;
    }
    *column = static_cast<uint8_t>(bits);
  }
  const Residual residual(point, centre, stride);
  sheet.bases()[key] = residual.squared + residual.slope * sum4(along[0] + along[1]);
  sheet.slopes()[key] = residual.slope;
}

// A query, as sign codes need it.
class SignQuery {
 public:
  void start(const Mixer& mixer, const float* point, size_t stride) {
    mixed_.assign(point, point + stride);
    mixer.mix(mixed_.data());
    float widest = 0x1p-100f;
    total_ = 0;
    for (size_t axis = 0; axis < stride; axis += 4) {
      widest = std::max(widest, size_of_four(axis));
      total_ += size_of_four(axis);
    }
    unit_ = 2 * widest / kMaxSignEntry;
    tables_.resize(stride / 4 * kCells);
    for (size_t axis = 0; axis < stride; axis += 4) {
      const Float4 x = load4(&mixed_[axis]) / unit_;
      const Float4 low =
          Float4{-1, 1, -1, 1} * x[0] + Float4{-1, -1, 1, 1} * x[1] + (sum4(max4(x, -x)) + 0.5f);
      const float high[4] = {-x[2] - x[3], x[2] - x[3], x[3] - x[2], x[2] + x[3]};
      int32_t entries[kCells];
      for (size_t i = 0; i < 4; ++i) {
        const Int4 four = truncate4(clamp4(low + high[i], kMaxSignEntry));
        std::memcpy(entries + 4 * i, &four, sizeof four);
      }
      std::copy_n(entries, kCells, &tables_[axis / 4 * kCells]);
    }
  }

  float squared_distance_to(const float* centre) const {
    const size_t whole = mixed_.size() / 32 * 32;
    float rest = 0;
    for (size_t i = whole; i < mixed_.size(); ++i)
      rest += (mixed_[i] - centre[i]) * (mixed_[i] - centre[i]);
    return kernels().rough_distance(mixed_.data(), centre, whole) + rest;
  }

  // For a leaf whose centre is at this squared distance.
  SignLookup lookup(float squared, float margin) const {
    return {tables_.data(), mixed_.size() / 8, squared, unit_,
            margin * std::sqrt(squared) - total_};
  }

  // The greatest estimate that a key equal to the query can get. It would be 0, but for rounding.
  float worst_if_equal(const float* centre) const {
    const Residual residual(mixed_.data(), centre, mixed_.size());
    return residual.slope * unit_ * static_cast<float>(mixed_.size() / 8 + 1) +
           residual.squared * 0x1p-10f;
  }

 private:
  float size_of_four(size_t axis) const {
    const Float4 x = load4(&mixed_[axis]);
    return sum4(max4(x, -x));
  }

  std::vector<float> mixed_;
  std::vector<uint8_t> tables_;
  float unit_ = 0, total_ = 0;  // s . q is unit_ times the sum of s's entries, less total_.
};

}  // namespace ecore::knn::kdtree

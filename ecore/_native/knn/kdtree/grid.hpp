// A leaf's grid, and how keys and queries are rounded onto it, one stage at a time.
//
// A grid is an origin and one scale for all axes: a point lies (point - origin) * scale steps out.
// Both roundings measure the error that they make, since that is well under its worst case.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "knn/kdtree/float4.hpp"
#include "knn/kdtree/layout.hpp"

namespace ecore::knn::kdtree {

using Slot = uint32_t;

// A key on its way into a leaf.
struct Entry {
  Slot slot;
  const float* point;
};

inline constexpr float kLargestCode = 127;

struct RoundedKey {
  uint8_t bytes[kStageAxes];
  int16_t norm;
  float squared_error;  // From the point, once clipped to +-127 steps, to the codes.
  bool outlying;        // It was clipped, or its codes are longer than 362.
};

ECORE_INLINE RoundedKey round_key(const float* point, const float* origin, float scale) {
  Float4 farthest{}, squares{}, errors{};
  float codes[kStageAxes];
  for (size_t axis = 0; axis < kStageAxes; axis += 4) {
    const Float4 steps = (load4(point + axis) - load4(origin + axis)) * scale;
    const Float4 clipped = clamp4(steps, kLargestCode), code = round4(clipped);
    store4(codes + axis, code);
    farthest = max4(farthest, max4(steps, -steps));
    squares += code * code;
    errors += (clipped - code) * (clipped - code);
  }
  RoundedKey key;
  for (size_t axis = 0; axis < kStageAxes; ++axis) {
    key.bytes[axis] = static_cast<uint8_t>(static_cast<int32_t>(codes[axis]) + kCodeBias);
  }
  const int32_t norm = static_cast<int32_t>(sum4(squares)) / 4;
  key.norm = static_cast<int16_t>(std::min(norm, INT16_MAX));
  key.squared_error = sum4(errors);
  key.outlying = largest4(farthest) > kLargestCode || norm > INT16_MAX;
  return key;
}

// Four stages of a query, one in each lane, so that no sum runs across lanes.
class RoundedQuery {
 public:
  // Clipping a query to any cube around the keys only brings it closer to them. If keys were
  // clipped too, it must be the same cube; and as their codes may then be 508 long, the query's are
  // shorter. Rounding adds at most 2 to the length: 90 * 362 and 64 * 508 are both below 2^15.
  void round(const Shape& shape, size_t first_stage, const float* point, const float* origin,
             float scale, bool outliers) {
    const float clip = outliers ? kLargestCode : 4096, longest = outliers ? 61.9f : 87.9f;
    const size_t axes = 2 * shape.rows(first_stage);
    Float4 steps[kStageAxes], squares{};
    for (size_t axis = 0; axis < axes; axis += 4) {
      Float4 four[4];
      for (size_t lane = 0; lane < 4; ++lane) {
        const size_t at = std::min(first_stage + lane, shape.stages - 1) * kStageAxes + axis;
        four[lane] = clamp4((load4(point + at) - load4(origin + at)) * scale, clip);
      }
      transpose4(four);
      std::copy_n(four, 4, steps + axis);
      squares += (four[0] * four[0] + four[1] * four[1]) + (four[2] * four[2] + four[3] * four[3]);
    }
    const Float4 eighths = round4(sqrt4(squares) * (8 / longest) + 0.501f);
    const Float4 per_step = 8 / eighths;

    Float4 totals{}, lengths{}, errors{};
    for (size_t axis = 0; axis < axes; axis += 2) {
      const Float4 x = steps[axis] * per_step, y = steps[axis + 1] * per_step;
      const Float4 even = round4(x), odd = round4(y);
      const Int4 pairs = (truncate4(even) & 0xFF) | truncate4(odd * 256);
      std::memcpy(pairs_[axis / 2], &pairs, sizeof pairs);
      totals += even + odd;
      lengths += even * even + odd * odd;
      errors += (x - even) * (x - even) + (y - odd) * (y - odd);
    }
    eighths_ = truncate4(eighths);
    biases_ = truncate4(totals * float{-kCodeBias});
    lengths_ = lengths;
    squared_steps_ = eighths * eighths / 64;
    errors_ = errors * squared_steps_;
  }

  QueryCodes codes(size_t lane) const {
    return {&pairs_[0][lane], static_cast<int16_t>(eighths_[lane]),
            static_cast<int16_t>(biases_[lane])};
  }

  // Of codes * step / 8, exactly.
  double squared_length(size_t lane) const { return double{lengths_[lane]} * squared_steps_[lane]; }

  // From the clipped point to codes * step / 8.
  float squared_error(size_t lane) const { return errors_[lane]; }

 private:
  alignas(16) int32_t pairs_[kStageAxes / 2][kRoundedStages];
  Int4 eighths_, biases_;
  Float4 lengths_, squared_steps_, errors_;
};

// Chooses a grid. Any would be correct. A good one is fine, so that codes say much, yet leaves a
// little room for keys to come. Far outliers are left to be clipped.
class GridFit {
 public:
  GridFit(const Shape& shape, float* origin) : width_(shape.width), origin_(origin) {}

  // Writes the origin and returns the scale.
  float operator()(const Entry* entries, size_t count) const {
    std::vector<Entry> typical(entries, entries + count);
    centre_on(typical);
    const float whole = drop_farthest(typical);
    float reach = farthest(typical);
    if (whole <= 2 * reach || typical.size() == count) {
      reach = std::max(whole / 120, reach / 96);
    } else {
      centre_on(typical);
      reach = farthest(typical) / 80;
      if (reach == 0) reach = whole / 120;
    }
    // Keys that fill their cube evenly would be too long on a finer grid.
    return 1 / std::max({reach, deviation(typical) / 50, 0x1p-100f});
  }

 private:
  void centre_on(const std::vector<Entry>& entries) const {
    const float* first = entries[0].point;
    std::fill_n(origin_, width_, 0.0f);
    for (const Entry& entry : entries) {
      for (size_t axis = 0; axis < width_; ++axis) origin_[axis] += entry.point[axis] - first[axis];
    }
    const auto count = static_cast<float>(entries.size());
    for (size_t axis = 0; axis < width_; ++axis)
      origin_[axis] = first[axis] + origin_[axis] / count;
  }

  // The root mean square offset from the origin along an axis of the first stage.
  float deviation(const std::vector<Entry>& entries) const {
    double squares[kStageAxes] = {}, total = 0;
    for (const Entry& entry : entries) {
      for (size_t axis = 0; axis < kStageAxes; ++axis) {
        const double offset = entry.point[axis] - origin_[axis];
        squares[axis] += offset * offset;
      }
    }
    for (const double sum : squares) total += sum;
    return static_cast<float>(std::sqrt(total / static_cast<double>(kStageAxes * entries.size())));
  }

  // The largest offset from the origin along any axis.
  float farthest(const Entry& entry) const {
    Float4 most{};
    for (size_t axis = 0; axis < width_; axis += 4) {
      const Float4 offset = load4(entry.point + axis) - load4(origin_ + axis);
      most = max4(most, max4(offset, -offset));
    }
    return largest4(most);
  }

  float farthest(const std::vector<Entry>& entries) const {
    float most = 0;
    for (const Entry& entry : entries) most = std::max(most, farthest(entry));
    return most;
  }

  // Drops a sixteenth of the entries, and returns farthest() of all that there were.
  float drop_farthest(std::vector<Entry>& entries) const {
    float offsets[kMaxLeafKeys], ranked[kMaxLeafKeys];
    const size_t count = entries.size(), last = count - count / 16 - 1;
    for (size_t i = 0; i < count; ++i) ranked[i] = offsets[i] = farthest(entries[i]);
    std::nth_element(ranked, ranked + last, ranked + count);
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      if (!(offsets[i] > ranked[last])) entries[kept++] = entries[i];
    }
    entries.resize(kept);
    return *std::max_element(ranked + last, ranked + count);
  }

  size_t width_;
  float* origin_;
};

}  // namespace ecore::knn::kdtree

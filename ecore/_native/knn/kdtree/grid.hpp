// Chooses a leaf's grid, and finds the cells that a key lies in. layout.hpp defines the cells.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "knn/kdtree/float4.hpp"
#include "knn/kdtree/layout.hpp"
#include "knn/vectors.hpp"

namespace ecore::knn::kdtree {

using Slot = uint32_t;

// A key on its way into a leaf.
struct Entry {
  Slot slot;
  const float* point;
};

// One stage of a key.
struct KeyCodes {
  uint8_t coarse[kStageRows];  // A byte for each row.
  uint8_t fine[kStageAxes];
  bool outlying;  // It lies beyond the fine cells.
};

// A stage's worth of numbers as one vector, which the compiler splits if the CPU's are narrower.
template <class T, size_t Count = kStageAxes>
using Each = Vector<Vectors<Count * sizeof(T)>, T>;

// Each byte has the coarse codes of two axes, which are the middle half of their fine codes' range.
ECORE_INLINE Each<uint8_t, kStageRows> coarse_codes_of(Each<uint8_t> fine) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the even axis is a pair's low byte");
  const Each<uint8_t> lowest = Each<uint8_t>{} + 64, highest = Each<uint8_t>{} + 191;
  fine = fine > lowest ? fine : lowest;
  fine = fine < highest ? fine : highest;
  const auto pairs = reinterpret_cast<Each<uint16_t, kStageRows>>(fine - lowest);
  const auto packed = (pairs >> 3 & 0x0F) | (pairs >> 7 & 0xF0);
  return __builtin_convertvector(packed, Each<uint8_t, kStageRows>);
}

// `Level` is as with_vectors() passes it. Every level gives the same codes.
template <class Level = Vectors<16>>
ECORE_INLINE KeyCodes codes_of(const float* point, const StageGrid& grid) {
  using Floats = Vector<Level, float>;
  using Ints = Vector<Level, int32_t>;
  const Floats most = Floats{} + kMiddleFineCode;
  int32_t cells[kStageAxes];  // A fine code, and a second byte that marks an outlying coordinate.
  for (size_t axis = 0; axis < kStageAxes; axis += sizeof(Floats) / sizeof(float)) {
    Floats x, origin, step;
    std::memcpy(&x, point + axis, sizeof x);
    std::memcpy(&origin, grid.origin + axis, sizeof origin);
    std::memcpy(&step, grid.step + axis, sizeof step);
    const Floats fine_steps = (x - origin) / step * kFineCellsInStep;
    const Floats lowered = fine_steps < most ? fine_steps : most;
    const Ints code = __builtin_convertvector((lowered > -most ? lowered : -most) + 128, Ints);
    const Ints marked = fine_steps * fine_steps > 128 * 128 ? code + 256 : code;
    std::memcpy(cells + axis, &marked, sizeof marked);
  }
  Each<int32_t> all;
  std::memcpy(&all, cells, sizeof all);
  const auto shorts = __builtin_convertvector(all, Each<int16_t>);
  const auto fine = __builtin_convertvector(shorts, Each<uint8_t>);
  const auto marks =
      reinterpret_cast<Each<uint64_t, 2>>(__builtin_convertvector(shorts >> 8, Each<uint8_t>));
  const auto coarse = coarse_codes_of(fine);
  KeyCodes key;
  std::memcpy(key.fine, &fine, sizeof fine);
  std::memcpy(key.coarse, &coarse, sizeof coarse);
  key.outlying = (marks[0] | marks[1]) != 0;
  return key;
}

// Any grid would be correct. A good one has small cells, yet few keys in the outer ones.
inline constexpr float kStepInDeviations = 0.3f;

class GridFit {
 public:
  // `grid` has one element for each stage.
  GridFit(const Shape& shape, StageGrid* grid) : stages_(shape.stages), grid_(grid) {}

  // Writes the grid and returns its widest step.
  float operator()(const Entry* entries, size_t count) const {
    std::vector<Entry> typical(entries, entries + count);
    centre_on(typical);
    const float farthest = drop_outliers(typical);
    if (typical.size() < count) centre_on(typical);
    float widest = 0;
    for (size_t stage = 0; stage < stages_; ++stage) {
      widest = std::max(widest, choose_steps(typical, stage, farthest));
    }
    if (widest == 0) widest = farthest / 8;
    widest = std::max(widest, 0x1p-100f);
    // An axis along which the keys agree today needs room for those to come.
    for (StageGrid* stage = grid_; stage < grid_ + stages_; ++stage) {
      for (float& step : stage->step) step = std::max(step, widest / 64);
    }
    return widest;
  }

 private:
  void centre_on(const std::vector<Entry>& entries) const {
    const auto count = static_cast<float>(entries.size());
    for (size_t stage = 0; stage < stages_; ++stage) {
      const float* first = entries[0].point + stage * kStageAxes;
      Float4 sums[4] = {};
      for (const Entry& entry : entries) {
        const float* point = entry.point + stage * kStageAxes;
        for (size_t i = 0; i < 4; ++i) sums[i] += load4(point + 4 * i) - load4(first + 4 * i);
      }
      for (size_t i = 0; i < 4; ++i) {
        store4(grid_[stage].origin + 4 * i, load4(first + 4 * i) + sums[i] / count);
      }
    }
  }

  // The mean fourth power over the variance is 3 variances on a Gaussian axis. On one that is
  // mostly zero, it is the square of the rare other values. This share of it makes the cells span
  // those.
  static constexpr float kTailShare = 0.2f;
  // Keys that take only two values along an axis go just inside the outer cells, whose gaps are
  // then nearly the true ones. Their range is this many steps.
  static constexpr float kStepsBetweenTwoValues = 14.1f;

  // Each axis's cells span a few deviations about the mean, or the keys' range if that is less.
  // Powers are taken in units of `size`, to stay within float32. Returns the widest step.
  float choose_steps(const std::vector<Entry>& entries, size_t stage, float size) const {
    StageGrid& grid = grid_[stage];
    size = std::max(size, 0x1p-100f);
    Float4 squares[4] = {}, fourths[4] = {}, lows[4] = {}, highs[4] = {};
    for (const Entry& entry : entries) {
      const float* point = entry.point + stage * kStageAxes;
      for (size_t i = 0; i < 4; ++i) {
        const Float4 offset = load4(point + 4 * i) - load4(grid.origin + 4 * i);
        const Float4 scaled = offset * (1 / size), square = scaled * scaled;
        squares[i] += square;
        fourths[i] += square * square;
        lows[i] = min4(lows[i], offset);
        highs[i] = max4(highs[i], offset);
      }
    }
    Float4 widest{};
    for (size_t i = 0; i < 4; ++i) {
      const Float4 variance = squares[i] / static_cast<float>(entries.size());
      const Float4 tail = fourths[i] / (squares[i] + 0x1p-100f) * kTailShare;
      const Float4 half_span = sqrt4(max4(variance, tail)) * size * (8 * kStepInDeviations);
      const Float4 low = max4(lows[i], -half_span), high = min4(highs[i], half_span);
      store4(grid.origin + 4 * i, load4(grid.origin + 4 * i) + (low + high) / 2);
      // The variance is this large only if every key is at one end of the range.
      const Float4 largest_variance = (-lows[i] / size) * (highs[i] / size);
      Float4 step = high - low;
      for (size_t lane = 0; lane < 4; ++lane) {
        step[lane] /= variance[lane] > 0.95f * largest_variance[lane] ? kStepsBetweenTwoValues : 16;
      }
      store4(grid.step + 4 * i, step);
      widest = max4(widest, step);
    }
    return largest4(widest);
  }

  // The largest offset from the origin along any axis.
  float offset_of(const Entry& entry) const {
    Float4 most{};
    for (size_t stage = 0; stage < stages_; ++stage) {
      for (size_t axis = 0; axis < kStageAxes; axis += 4) {
        const Float4 offset =
            load4(entry.point + stage * kStageAxes + axis) - load4(grid_[stage].origin + axis);
        most = max4(most, max4(offset, -offset));
      }
    }
    return largest4(most);
  }

  // Drops the entries that lie far beyond fifteen sixteenths of them. Returns the offset of those.
  float drop_outliers(std::vector<Entry>& entries) const {
    float offsets[kMaxLeafKeys], ranked[kMaxLeafKeys];
    const size_t count = entries.size(), last = count - count / 16 - 1;
    for (size_t i = 0; i < count; ++i) ranked[i] = offsets[i] = offset_of(entries[i]);
    std::nth_element(ranked, ranked + last, ranked + count);
    // A far outlier moves the mean, and with it every offset, so the cut is made without slack.
    const bool any_far = *std::max_element(ranked + last, ranked + count) > 3 * ranked[last];
    if (!any_far) return ranked[last];
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      if (offsets[i] <= ranked[last]) entries[kept++] = entries[i];
    }
    entries.resize(kept);
    return ranked[last];
  }

  size_t stages_;
  StageGrid* grid_;
};

}  // namespace ecore::knn::kdtree

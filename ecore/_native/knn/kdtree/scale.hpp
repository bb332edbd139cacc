// The units in which one query measures its gaps to one leaf's coarse cells.
//
// A key's sum is a byte, in 254ths of a squared length that the caller gives: usually the query's
// reach, so that a sum which saturates is out of reach. A stage that adds little to the sums keeps
// its tables in a finer unit, or rounding each of its 16 gaps down would lose most of that.
// Every rounding and every saturation makes a sum smaller, so it stays a lower bound.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "knn/kdtree/float4.hpp"
#include "knn/kdtree/grid.hpp"

namespace ecore::knn::kdtree {

class Scale {
 public:
  Scale() = default;

  Scale(double length, float widest_step)
      : factor_(
            static_cast<float>(std::min(256 * std::sqrt(254.5) / length, 0x1p26 / widest_step))) {}

  // The largest sum that a key within this reach can have.
  uint8_t limit(double reach) const {
    const double scaled = reach * factor_ / 256;
    return static_cast<uint8_t>(std::min(scaled * scaled, 255.0));
  }

  // The same for a sum of fine codes over some axes. `error` is the sum of what place_span()
  // returned.
  float fine_limit(double reach, float error, size_t axes) const {
    const double scaled = reach * factor_ + std::sqrt(error);
    const double rounding = 1 + static_cast<double>(axes + 64) * 0x1p-23;
    return static_cast<float>(std::min(scaled * scaled * rounding + 1, 0x1p127));
  }

  float factor() const { return factor_; }

  // Puts one stage of a point on a grid, and returns the fineness of its tables.
  ECORE_INLINE unsigned place(const float* point, const StageGrid& grid, StageQuery& query) const {
    Float4 offsets[4], steps[4], squares{};
    for (size_t i = 0; i < 4; ++i) {
      // A clamped offset is only closer to every edge.
      offsets[i] = clamp4((load4(point + 4 * i) - load4(grid.origin + 4 * i)) * factor_, 0x1p30f);
      steps[i] = max4(load4(grid.step + 4 * i) * factor_, Float4{} + 0x1p-40f);
      squares += offsets[i] * offsets[i] + steps[i] * steps[i] * kVarianceInSteps;
    }
    // `squares` is a typical key's squared distance in this stage.
    const float needed = sum4(squares) * (kSaturationShare / 255 / 65536);
    unsigned fineness = 0;
    for (unsigned i = 1; i <= kMaxFineness; ++i)
      fineness += needed <= 1.0f / static_cast<float>(1u << i);
    const float stretch = kRootsOfPowers[fineness];
    for (size_t i = 0; i < 4; ++i) {
      store4(query.offset + 4 * i, offsets[i] * stretch);
      store4(query.step + 4 * i, steps[i] * stretch);
    }
    return fineness;
  }

 private:
  static constexpr float kRootsOfPowers[kMaxFineness + 1] = {1,         1.4142135f, 2,
                                                             2.828427f, 4,          5.656854f};
  static constexpr float kVarianceInSteps = 1 / (kStepInDeviations * kStepInDeviations);
  // The total of a stage's even or odd axes saturates at no less than this share of a typical key's
  // sum. More would round small gaps down further, and less would cut large ones short.
  static constexpr float kSaturationShare = 0.7f;

  float factor_;  // Takes a length to 256 times the square root of the sums' unit.
};

}  // namespace ecore::knn::kdtree

// Works out how near a true neighbour came to failing each check of a search: see plan.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "knn/kdtree/plan.hpp"
#include "knn/kdtree/query.hpp"
#include "knn/kdtree/tree.hpp"

namespace ecore::knn::kdtree {

// The query must have entered the tree that holds the slot, under a plan that reads sign codes if
// there are any. `farthest` is its k-th squared distance.
inline Marks marks_of(Slot slot, const Query& query, double farthest, const Tree& tree,
                      const Leaves& leaves) {
  Marks marks{};
  if (farthest == 0) return marks;  // Equal keys pass under any plan.
  // The factor covers the search's own rounding.
  const auto share = [&](double squared, double from = 0) {
    if (squared <= from) return 0.0f;
    if (!(squared < farthest)) return 1.0f;
    const double exact = std::sqrt((squared - from) / (farthest - from));
    return static_cast<float>(std::min(exact * 1.001, 1.0));
  };
  // No mark needs to be a million, which also stands for one where float32 has overflowed.
  const auto ratio = [](double excess, double unit) {
    return excess <= 0 ? 0 : excess / unit < 1e6 ? static_cast<float>(excess / unit) : 1e6f;
  };
  const Shape& shape = leaves.shape();
  const Leaves::Place place = leaves.place(slot);
  const Leaf& leaf = leaves[place.leaf];
  marks[kBoxCheck] = share(tree.nodes().gap(leaf.node, query.point()), query.home_gap());

  double squared = 0;
  for (size_t stage = 0; stage < shape.stages; ++stage) {
    const StageGrid& grid = leaves.grid(place.leaf)[stage];
    const uint8_t* codes = leaves.column(leaf, place.index, stage);
    for (size_t axis = 0; axis < shape.rows(stage) * kRowAxes; ++axis) {
      const size_t cell = codes[axis / 2 * kRowBytes] >> axis % 2 * 4 & 15;
      const double offset = query.point()[stage * kStageAxes + axis] - grid.origin[axis];
      const double step = grid.step[axis];
      const double gap =
          std::max({low_edge(cell) * step - offset, offset - high_edge(cell) * step, 0.0});
      squared += gap * gap;
    }
    marks[check_after(stage + 1)] = share(squared);
  }
  if (shape.sign_rows == 0) return marks;

  const float to_centre = query.signs().squared_distance_to(leaves.mixed_centre(place.leaf));
  const SignSheet sheet = leaves.signs(leaf, place.index);
  const size_t key = place.index % kSheetKeys;
  float estimates[kSheetKeys];
  uint64_t near;
  kernels().estimate(&sheet.bytes, 1, query.signs().lookup(to_centre, 0), 0, estimates, &near);
  marks[kSignCheck] = ratio(estimates[key] - farthest, sheet.slopes()[key] * std::sqrt(to_centre));
  return marks;
}

}  // namespace ecore::knn::kdtree

// How far a search may cut corners. An audit chooses this, and the default cuts none.
//
// A true neighbour's distance is spread over all the axes, so a bound from only some of them rarely
// comes near the k-th distance. A plan says how near it may come before the key is given up.
#pragma once

#include <array>
#include <cstddef>

namespace ecore::knn::kdtree {

// A key must pass a check at its leaf's box, and then either one after each stage of its coarse
// codes, or the one of its sign codes.
inline constexpr size_t kBoxCheck = 0, kSignCheck = 9, kChecks = 10;

// Later stages add less each, so they share checks.
constexpr size_t check_after(size_t stages) {
  return stages <= 4 ? stages : stages <= 6 ? 5 : stages <= 8 ? 6 : stages <= 16 ? 7 : 8;
}

// A number for each check. At the sign codes it is a margin, as signs.hpp defines it. At the others
// it is a bound on the distance, as a share of the k-th distance. A query that is unlike the keys
// is far from every box, so at the boxes both squares count from the gap to the query's own leaf.
using Marks = std::array<float, kChecks>;

struct Plan {
  Marks most = {1, 1, 1, 1, 1, 1, 1, 1, 1, 0};  // The greatest marks that pass.
  bool by_signs = false;
};

inline constexpr Plan kExact;

}  // namespace ecore::knn::kdtree

// The largest size of a key's coordinate, in every memory and backend.
#pragma once

namespace ecore::knn {

// Squared distances between such keys stay finite even in float32, at moderate widths.
inline constexpr float kKeyLimit = 1e17f;

}  // namespace ecore::knn

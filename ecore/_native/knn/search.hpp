// One table's share of a call that may search several tables.
//
// Layout: a call is an array of these, and one array of all their queries, in the same order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "knn/filter.hpp"

namespace ecore::knn {

struct TableSearch {
  size_t table;
  size_t count;  // Of queries.
  size_t k;
  double* distances;  // (count, k)
  int64_t* slots;     // (count, k)
  Filter filter{};
};

}  // namespace ecore::knn

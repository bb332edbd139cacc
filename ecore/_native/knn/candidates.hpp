// The host's share of a flat search on a device, which ranks rows by |q|^2 + |x|^2 - 2 q.x in
// float32: centring what goes up, and making exact what comes back.
//
// Layout: the device holds the keys, less a common centre, in dense rows. For each query it
// returns `fetch` rows, with the squared distances that it computed for them.
// Complexity: O(dim) to centre a row; O(fetch dim) to settle a query.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "knn/key_store.hpp"

namespace ecore::knn {

// Writes the row less the centre, and returns the squared norm of that.
inline double centre_row(const float* row, const float* centre, size_t dim, float* out) {
  for (size_t i = 0; i < dim; ++i) out[i] = row[i] - centre[i];
  double norm = 0;
  for (size_t i = 0; i < dim; ++i) norm += double{out[i]} * out[i];
  return norm;
}

// Whether every key that was not fetched is farther than the k-th found. All distances are
// squared: `worst` is the largest that the device reported, `kth` the k-th exact one, and
// `query_norm` is taken from the centre.
//
// Suppose a key x is within sqrt(kth) of q. Then |q| + |x| <= reach = 2|q| + sqrt(kth), whatever
// outliers are stored. With u the unit roundoff, the device's figure for x is off by at most
// reach^2 times: 2u from centring, (1 + u)^dim - 1 from the sums in any order, 2u from joining the
// three terms, and `product_roundoff`. So the figure is at most kth + error. If `worst` is above
// that, x was fetched. Taking 2u for u covers hardware that truncates, and the terms of second
// order; the last term covers underflow, even when it is flushed to zero.
inline bool certified(double worst, double kth, double query_norm, double dim,
                      double product_roundoff) {
  constexpr double kRoundoff = 0x1p-24, kSmallestNormal = 0x1p-126;
  const double relative = std::expm1((dim + 8) * 2 * kRoundoff) + 2 * product_roundoff;
  const double reach = 2 * std::sqrt(query_norm) + std::sqrt(kth);
  return worst > kth + relative * reach * reach + 8 * (dim + 1) * kSmallestNormal * (1 + reach);
}

// What a device returned for some queries to one table.
struct Fetched {
  const float* distances;  // (count, fetch)
  const int64_t* rows;     // (count, fetch)
  size_t fetch;
  const int64_t* slot_of_row;
  size_t num_rows;
  double product_roundoff;
};

// Scores the candidates exactly, as KeyStore::rank does. Marks the queries whose k nearest may
// include a key that was not fetched, and returns how many there are.
inline size_t settle(const KeyStore& store, const float* queries, const double* query_norms,
                     size_t count, const Fetched& fetched, size_t k, double* distances,
                     int64_t* slots, uint8_t* doubtful) {
  const size_t fetch = fetched.fetch;
  std::vector<int64_t> candidates(count * fetch);
  for (size_t i = 0; i < candidates.size(); ++i) {
    const auto row = static_cast<uint64_t>(fetched.rows[i]);
    candidates[i] = row < fetched.num_rows ? fetched.slot_of_row[row] : -1;
  }
  store.rank(queries, count, candidates.data(), fetch, k, distances, slots);

  size_t total = 0;
  for (size_t query = 0; query < count; ++query) {
    float worst = -HUGE_VALF;
    bool whole = true;  // Padding or NaN means that the device skipped rows.
    for (size_t i = query * fetch; i < (query + 1) * fetch; ++i) {
      worst = std::max(worst, fetched.distances[i]);
      whole = whole && candidates[i] >= 0 && !std::isnan(fetched.distances[i]);
    }
    doubtful[query] = !(whole && certified(worst, distances[query * k + k - 1], query_norms[query],
                                           store.dim(), fetched.product_roundoff));
    total += doubtful[query];
  }
  return total;
}

}  // namespace ecore::knn

// Returns and gradients: the memories' arithmetic on plain arrays, which reads no table.
#pragma once

#include <algorithm>
#include <cstddef>

namespace ecore::episodic {

// out[t] = rewards[t] + gamma * out[t + 1], with nothing after the last.
inline void discounted_sums(const double* rewards, size_t count, double gamma, double* out) {
  double sum = 0;
  for (size_t t = count; t-- > 0;) out[t] = sum = rewards[t] + gamma * sum;
}

// Writes on_keys[i][j] = pulls[i][j] * (queries[i] - keys[i][j]) for each of `count` queries and
// its k neighbours, and on_queries[i] = minus their sum over j.
inline void pull_gradients(const float* queries, const float* keys, const double* pulls,
                           size_t count, size_t k, size_t dim, double* on_queries,
                           double* on_keys) {
  for (size_t row = 0; row < count; ++row, queries += dim, on_queries += dim) {
    std::fill_n(on_queries, dim, 0.0);
    for (size_t j = 0; j < k; ++j, keys += dim, on_keys += dim) {
      const double pull = *pulls++;
      for (size_t i = 0; i < dim; ++i) {
        const double gradient = (double{queries[i]} - double{keys[i]}) * pull;
        on_keys[i] = gradient;
        on_queries[i] -= gradient;
      }
    }
  }
}

}  // namespace ecore::episodic

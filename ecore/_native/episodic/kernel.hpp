// Turns the distances to a key's neighbours into weights, and averages with them.
//
// Invariant: the nearest neighbour weighs exactly 1 and the weights never rise with distance, so
// their sum lies in [1, n] at any scale of keys: nothing overflows, and nothing divides by zero.
// Complexity: O(n) for n neighbours.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

namespace ecore::episodic {

enum class KernelKind { uniform, inverse, softmax };

struct Kernel {
  KernelKind kind = KernelKind::uniform;
  double delta = 1e-3;     // inverse: 1 / (d² + delta)
  double bandwidth = 1.0;  // softmax: exp(-d / bandwidth)

  // Weighs `count` squared distances, given in ascending order, and returns the weights' sum.
  double weights(const double* squared, size_t count, double* out) const {
    double sum = 0;
    for (size_t j = 0; j < count; ++j) sum += out[j] = relative(squared[j], squared[0]);
    return sum;
  }

 private:
  double relative(double squared, double nearest) const {
    switch (kind) {
      case KernelKind::inverse:
        return (nearest + delta) / (squared + delta);
      case KernelKind::softmax:
        return std::exp((std::sqrt(nearest) - std::sqrt(squared)) / bandwidth);
      case KernelKind::uniform:
        break;
    }
    return 1.0;
  }
};

// Σ weights[j]·value(j) / total. The mean of finite values is finite, even where their sum is not.
template <class Value>
double weighted_mean(const double* weights, size_t count, double total, Value value) {
  double sum = 0;
  for (size_t j = 0; j < count; ++j) sum += weights[j] * value(j);
  if (std::isfinite(sum)) return sum / total;

  double mean = 0;
  for (size_t j = 0; j < count; ++j) mean += weights[j] / total * value(j);
  constexpr double largest = std::numeric_limits<double>::max();
  return std::clamp(mean, -largest, largest);
}

}  // namespace ecore::episodic

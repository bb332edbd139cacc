// One step of gradient descent on stored keys and values.
//
// The gradients of a repeated handle are summed in float64, in the order given, and applied once.
// Invariant: every result is computed and checked before the first is stored. Signals are handled
// only until then, so neither Ctrl-C nor a handler that saves the memory sees half a step.
// Complexity: O(n log n + n·dim) for n gradients, plus the index's work for each distinct key.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

#include "episodic/entries.hpp"
#include "episodic/value_memory.hpp"
#include "knn/key_limit.hpp"
#include "knn/unit_length.hpp"

namespace ecore::episodic {

class GradientStep {
 public:
  // Either kind of gradient may be null. Throws std::invalid_argument if a result is out of range.
  // With `unit_keys`, a key turns but keeps its length of 1.
  GradientStep(ValueMemory& memory, const int64_t* handles, size_t count,
               const double* key_gradients, const double* value_gradients, double rate,
               bool unit_keys)
      : memory_(memory), tables_(memory.tables()), dim_(tables_.dim()), unit_keys_(unit_keys) {
    for_each_live(tables_, handles, count,
                  [&](size_t i, Entry) { uses_.push_back({handles[i], i}); });
    std::sort(uses_.begin(), uses_.end());
    if (key_gradients) keys_.reserve(uses_.size() * dim_);
    for (auto first = uses_.cbegin(), last = first; first != uses_.cend(); first = last) {
      while (last != uses_.cend() && last->first == first->first) ++last;
      entries_.push_back(tables_.locate(first->first));
      if (key_gradients) plan_key(first, last, key_gradients, rate);
      if (value_gradients) plan_value(first, last, value_gradients, rate);
      if (entries_.size() % kEntriesPerPoll == 0) tables_.poll();
    }
  }

  // Returns how many of the handles were live.
  size_t apply() {
    if (!keys_.empty()) tables_.reserve_moves(entries_);
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (!keys_.empty()) tables_.move_key(entries_[i], &keys_[i * dim_]);
      if (!values_.empty()) memory_.value(entries_[i]) = values_[i];
    }
    tables_.flush();
    return uses_.size();
  }

 private:
  using Uses = std::vector<std::pair<int64_t, size_t>>;  // (handle, row of its gradient)
  using Use = Uses::const_iterator;

  const double* summed(Use first, Use last, const double* gradients) {
    const double* sum = gradients + first->second * dim_;
    sum_.resize(dim_);
    for (Use use = first + 1; use != last; ++use, sum = sum_.data()) {
      const double* row = gradients + use->second * dim_;
      for (size_t i = 0; i < dim_; ++i) sum_[i] = sum[i] + row[i];
    }
    return sum;
  }

  // The gradient less its part along the key, which could only shrink the key or flip it over.
  const double* across(const float* key, const double* gradient) {
    double along = 0;
    for (size_t i = 0; i < dim_; ++i) along += gradient[i] * key[i];
    along /= knn::squared_length(key, dim_);
    for (size_t i = 0; i < dim_; ++i) sum_[i] = gradient[i] - along * key[i];
    return sum_.data();
  }

  void plan_key(Use first, Use last, const double* gradients, double rate) {
    const double* sum = summed(first, last, gradients);
    const float* old = tables_.key(entries_.back());
    if (unit_keys_) sum = across(old, sum);
    keys_.resize(keys_.size() + dim_);
    float* key = &keys_[keys_.size() - dim_];
    // The compiler vectorises these two loops only while they are apart.
    for (size_t i = 0; i < dim_; ++i) key[i] = static_cast<float>(old[i] - rate * sum[i]);
    int outside = 0;
    for (size_t i = 0; i < dim_; ++i) outside |= !(std::fabs(key[i]) <= knn::kKeyLimit);
    if (outside) {
      throw std::invalid_argument(
          "key_gradients must keep keys within ±1e17, but this step would move one beyond");
    }
    if (unit_keys_ && !knn::scale_to_unit_length(key, dim_, key)) {
      throw std::invalid_argument(
          "key_gradients must leave keys a direction, but this step would make one zero");
    }
  }

  void plan_value(Use first, Use last, const double* gradients, double rate) {
    double sum = 0;
    for (Use use = first; use != last; ++use) sum += gradients[use->second];
    values_.push_back(memory_.value(entries_.back()) - rate * sum);
    if (!std::isfinite(values_.back())) {
      throw std::invalid_argument(
          "value_gradients must keep values finite, but this step would make one overflow");
    }
  }

  ValueMemory& memory_;
  KeyedTables& tables_;
  size_t dim_;
  bool unit_keys_;
  Uses uses_;
  std::vector<Entry> entries_;
  std::vector<float> keys_;
  std::vector<double> values_;
  std::vector<double> sum_;
};

inline size_t descend(ValueMemory& memory, const int64_t* handles, size_t count,
                      const double* key_gradients, const double* value_gradients, double rate,
                      bool unit_keys) {
  return GradientStep(memory, handles, count, key_gradients, value_gradients, rate, unit_keys)
      .apply();
}

}  // namespace ecore::episodic

// Priorities p and their masses p**alpha, with the total mass and the least positive p.
//
// Layout: p in a flat array, the masses in a sum tree, and the least positive p of each run of 64
// in a min tree. An update seldom changes its run's least, so it seldom touches the min tree.
// Invariant: a mass is 0 exactly when its p is.
// Complexity: O(log n) an update.
#pragma once

#include <algorithm>
#include <utility>

#include "base/paged_array.hpp"
#include "replay/samplers/draws.hpp"

namespace ecore::replay {

class Priorities {
 public:
  explicit Priorities(size_t capacity)
      : values_(capacity), masses_(capacity), least_((capacity + kRun - 1) / kRun) {}

  double operator[](size_t index) const { return values_[index]; }
  const double* values() const { return values_.data(); }
  SumTree& masses() { return masses_; }
  const SumTree& masses() const { return masses_; }
  // Infinite if no priority is positive.
  double least() const { return least_.root(); }
  size_t nbytes() const { return values_.nbytes() + masses_.nbytes() + least_.nbytes(); }

  void reserve(size_t count) {
    values_.reserve(count);
    masses_.reserve(count);
    least_.reserve((count + kRun - 1) / kRun);
  }

  void set(size_t index, double value, double mass) {
    set_value(index, value);
    masses_.set(index, mass);
  }

  // Changes entries that were set before. The last duplicate wins.
  void set(const int64_t* indices, const double* values, const double* masses, size_t count) {
    masses_.set(indices, masses, count);
    for (size_t i = 0; i < count; ++i) load_line(&values_[indices[i]]);
    const double* leasts = least_.leaves();
    for (size_t i = 0; i < count; ++i) {
      double& stored = values_[indices[i]];
      const size_t run = static_cast<size_t>(indices[i]) / kRun;
      if (run < least_.extent() && std::min(stored, values[i]) > leasts[run]) {
        stored = values[i];
      } else {
        set_value(indices[i], values[i]);
      }
    }
  }

  // Sets the consecutive entries from `first` on.
  void assign(size_t first, const double* values, const double* masses, size_t count) {
    masses_.assign(first, masses, count);
    values_.grow(first + count);
    for (size_t at = first, end = first + count; at < end;) {
      const size_t run = at / kRun, stop = std::min(end, (run + 1) * kRun);
      const double least = least_.get(run);
      bool may_change = false;
      for (; at < stop; ++at, ++values) {
        const double value = *values, old = std::exchange(values_[at], value);
        may_change |= (old != value) & ((old == least) | (value < least));
      }
      if (may_change) rescan(run, -1);
    }
  }

  void clear() {
    values_.clear();
    masses_.clear();
    least_.clear();
  }

 private:
  static constexpr size_t kRun = 64;

  void set_value(size_t index, double value) {
    values_.grow(index + 1);
    const double old = values_[index], least = least_.get(index / kRun);
    values_[index] = value;
    if (value < least && value > 0) {
      least_.set(index / kRun, value);
    } else if (old == least && value != old) {
      rescan(index / kRun, least);
    }
  }

  // Nothing in the run is below `floor`, so finding that value ends the search.
  void rescan(size_t run, double floor) {
    double least = trees::Min::kNeutral;
    for (size_t i = run * kRun; i < std::min((run + 1) * kRun, values_.size()); ++i) {
      if (values_[i] == floor) return;
      if (values_[i] > 0) least = std::min(least, values_[i]);
    }
    least_.set(run, least);
  }

  PagedArray<double> values_;
  SumTree masses_;
  trees::MinTree least_;
};

}  // namespace ecore::replay

// One learner's view of the stored steps: how it draws them, and its priorities if it has any.
//
// Layout: priorities by slot. With demonstrations, a second copy of the pinned steps' priorities
// by rank, so that drawing only those needs no rejection. A max tree only for "max_stored".
// Complexity: O(log n) a draw or update; a uniform channel holds nothing.
#pragma once

#include <optional>

#include "replay/draws.hpp"
#include "replay/pinned.hpp"
#include "replay/power.hpp"
#include "replay/priorities.hpp"

namespace ecore::replay {

enum class Sampler { uniform, prioritized, episodes };

struct ChannelOptions {
  Sampler sampler = Sampler::uniform;
  Draw draw = Draw::independent;
  double alpha = 1;
  double epsilon = 0;
  bool initial_is_stored_max = false;
  bool normalize_over_batch = false;
};

class Channel {
 public:
  // `pinned` is null without demonstrations, and otherwise outlives the channel.
  Channel(const ChannelOptions& options, size_t capacity, const PinnedSteps* pinned)
      : options(options), limit(greatest_base(options.alpha)), pinned_(pinned) {
    if (!prioritized()) return;
    all_.emplace(capacity);
    if (pinned) of_pinned_.emplace(capacity);
    if (options.initial_is_stored_max) greatest_.emplace(capacity);
  }

  bool prioritized() const { return options.sampler == Sampler::prioritized; }
  Priorities& priorities(bool pinned_only) { return pinned_only ? *of_pinned_ : *all_; }
  double priority(Slot slot) const { return all_ ? (*all_)[slot] : 1; }
  double mass_of(double priority) const {
    return priority > 0 ? power(priority, options.alpha) : 0;
  }

  size_t nbytes() const {
    return (all_ ? all_->nbytes() : 0) + (of_pinned_ ? of_pinned_->nbytes() : 0) +
           (greatest_ ? greatest_->nbytes() : 0);
  }

  // The priority of a step that comes without one.
  double initial() const {
    if (!greatest_) return max_seen;
    return greatest_->root() > 0 ? greatest_->root() : 1;
  }

  void set(Slot slot, double priority) {
    if (priority != last_priority_) {  // New steps mostly share one priority.
      last_priority_ = priority;
      last_mass_ = mass_of(priority);
    }
    all_->set(slot, priority, last_mass_);
    max_seen = std::max(max_seen, priority);
    mirror(slot, priority, last_mass_);
  }

  // Up to kDrawBlock steps. The last duplicate wins.
  void set(const int64_t* slots, const double* priorities, size_t count) {
    double masses[kDrawBlock];
    power(priorities, options.alpha, masses, count);
    for (size_t i = 0; i < count; ++i) {
      if (priorities[i] == 0) masses[i] = 0;
      if (priorities[i] > max_seen) max_seen = priorities[i];
    }
    all_->set(slots, priorities, masses, count);
    if (!greatest_ && !of_pinned_) return;
    for (size_t i = 0; i < count; ++i) mirror(slots[i], priorities[i], masses[i]);
  }

  // Loading: sets consecutive slots, whose pinned steps are known by now.
  void assign(size_t first, const double* priorities, const double* masses, size_t count) {
    all_->assign(first, priorities, masses, count);
    for (size_t i = 0; i < count; ++i) mirror(first + i, priorities[i], masses[i]);
  }

  // The importance weights of draws from priorities(pinned_only).
  void weigh(bool pinned_only, const int64_t* indices, size_t count, double beta, float* weights) {
    const Priorities& from = priorities(pinned_only);
    const double* masses = from.masses().leaves();
    double least = options.normalize_over_batch ? Min::kNeutral : mass_of(from.least());
    if (options.normalize_over_batch) {
      for (size_t i = 0; i < count; ++i) least = std::min(least, masses[indices[i]]);
    }
    double ratios[kDrawBlock];
    for (size_t first = 0; first < count; first += kDrawBlock) {
      const size_t block = std::min(kDrawBlock, count - first);
      for (size_t i = 0; i < block; ++i) {
        ratios[i] = std::min(least / masses[indices[first + i]], 1.0);
      }
      power(ratios, beta, ratios, block);
      std::copy_n(ratios, block, weights + first);
    }
  }

  void clear() {
    if (all_) all_->clear();
    if (of_pinned_) of_pinned_->clear();
    if (greatest_) greatest_->clear();
    max_seen = 1;
    batches = 0;
  }

  const ChannelOptions options;
  const double limit;  // The greatest priority whose mass is safe to sum.
  double max_seen = 1;
  int64_t batches = 0;  // How many were drawn: the clock of a beta schedule.

 private:
  void mirror(Slot slot, double priority, double mass) {
    if (greatest_) greatest_->set(slot, priority);
    if (of_pinned_ && pinned_->contains(slot)) of_pinned_->set(pinned_->rank(slot), priority, mass);
  }

  const PinnedSteps* pinned_;
  std::optional<Priorities> all_;
  std::optional<Priorities> of_pinned_;
  std::optional<MaxTree> greatest_;
  double last_priority_ = 0;
  double last_mass_ = 0;
};

}  // namespace ecore::replay

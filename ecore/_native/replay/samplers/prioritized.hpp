// Draws a step in proportion to priority**alpha, and gives importance weights.
//
// Layout: priorities by slot. With demonstrations, a second copy of the pinned steps' priorities
// by rank, so that drawing only those needs no rejection. A max tree only for "max_stored".
// Complexity: O(log n) a draw or update.
#pragma once

#include "replay/samplers/power.hpp"
#include "replay/samplers/priorities.hpp"
#include "replay/samplers/sampler.hpp"

namespace ecore::replay {

class PrioritizedSampler : public Sampler {
 public:
  static constexpr const char* kKind = "prioritized";
  static constexpr bool kTakesRuns = true;

  PrioritizedSampler(const Settings& settings, StoredSteps steps)
      : Sampler(steps),
        alpha_(settings.number("alpha")),
        how_(draw_setting(settings)),
        normalize_over_batch_(settings.is("normalize", "batch")),
        all_(steps.table.capacity()) {
    if (steps.pinned) of_pinned_.emplace(steps.table.capacity());
    if (settings.is("initial", "max_stored")) greatest_.emplace(steps.table.capacity());
  }

  static PriorityRule rule(const Settings& settings) {
    return {settings.number("epsilon"), greatest_base(settings.number("alpha"))};
  }

  double priority(Slot slot) const { return all_[slot]; }
  double mass(Slot slot) const { return all_.masses().get(slot); }
  bool is_distinct() const { return how_ == Draw::distinct; }

  PriorityStats stats(bool pinned_only) const {
    const size_t count = steps_.size(pinned_only);
    if (count == 0) return {0, 0, HUGE_VAL, max_seen};
    const Priorities& from = pinned_only ? *of_pinned_ : all_;
    return {count, from.masses().root(), from.least(), max_seen};
  }

  size_t nbytes() const {
    return all_.nbytes() + (of_pinned_ ? of_pinned_->nbytes() : 0) +
           (greatest_ ? greatest_->nbytes() : 0);
  }

  void reserve(const Room& room) {
    all_.reserve(room.steps);
    if (of_pinned_) of_pinned_->reserve(room.pinned);
    if (greatest_) greatest_->reserve(room.steps);
  }

  void draw(Random& random, const DrawOptions& wanted, int64_t* slots) {
    Priorities& from = wanted.pinned_only ? *of_pinned_ : all_;
    if (how_ == Draw::distinct) require_distinct(wanted.count, steps_.size(wanted.pinned_only));
    if (from.masses().root() == 0)
      throw std::invalid_argument("cannot sample: every priority is 0");
    if (how_ == Draw::distinct) {
      DistinctScratch scratch;
      require_distinct(wanted.count,
                       draw_distinct(random, from.masses(), slots, wanted.count, scratch));
      shuffle(random, slots, wanted.count);  // The heaviest steps tend to come first.
    } else {
      draw_by_mass(random, from.masses(), how_, slots, wanted.count);
    }
    if (wanted.pinned_only) steps_.pinned->ranks_to_slots(slots, wanted.count);
  }

  bool propose(Random& random, SlotRange range, bool pinned_only, int64_t* slots,
               size_t count) const {
    if (pinned_only) {
      if (of_pinned_->masses().root() == 0) return false;
      draw_by_mass(random, of_pinned_->masses(), Draw::independent, slots, count);
      steps_.pinned->ranks_to_slots(slots, count);
      return true;
    }
    const SumTree& tree = all_.masses();
    const size_t end = std::min(range.begin + range.size, steps_.table.size());
    const double skipped = tree.reduce(0, range.begin);
    const double wrapped = tree.reduce(0, range.begin + range.size - end);
    const double total = wrapped + tree.reduce(range.begin, end);
    // A range with a tiny share of the mass would be drawn with too few bits of precision.
    if (total <= tree.root() * 0x1p-20) return false;
    double masses[kDrawBlock];
    for (size_t i = 0; i < count; ++i) {
      const double mass = random.uniform() * total;
      masses[i] = mass < wrapped ? mass : skipped + (mass - wrapped);
    }
    tree.find(masses, slots, count);
    return true;
  }

  void weigh(const DrawOptions& wanted, const int64_t* slots, float* weights) const {
    const double* masses = all_.masses().leaves();
    double least = HUGE_VAL;
    if (normalize_over_batch_) {
      for (size_t i = 0; i < wanted.count; ++i) least = std::min(least, masses[slots[i]]);
    } else {
      least = mass_of((wanted.pinned_only ? *of_pinned_ : all_).least());
    }
    double ratios[kDrawBlock];
    for (size_t first = 0; first < wanted.count; first += kDrawBlock) {
      const size_t block = std::min(kDrawBlock, wanted.count - first);
      for (size_t i = 0; i < block; ++i)
        ratios[i] = std::min(least / masses[slots[first + i]], 1.0);
      power(ratios, wanted.beta, ratios, block);
      std::copy_n(ratios, block, weights + first);
    }
  }

  void on_insert(Slot slot, std::optional<double> given) {
    const double priority = given ? *given : initial();
    all_.set(slot, priority, mass_of_new(priority));
    changed.mark(slot);
    max_seen = std::max(max_seen, priority);
    mirror(slot, priority, last_mass_);
  }

  void on_insert_run(Slot first, size_t count, const double* given) {
    if (count == 1) return on_insert(first, given ? std::optional(*given) : std::nullopt);
    double shared[kDrawBlock], masses[kDrawBlock];
    if (given) {
      masses_of(given, masses, count);
    } else {
      const double priority = initial();
      std::fill_n(shared, count, priority);
      std::fill_n(masses, count, mass_of_new(priority));
    }
    const double* priorities = given ? given : shared;
    max_seen = std::max(max_seen, *std::max_element(priorities, priorities + (given ? count : 1)));
    for (size_t i = 0; changed.is_watched() && i < count; ++i) changed.mark(first + i);
    assign(first, priorities, masses, count);
  }

  void update(const int64_t* slots, const double* priorities, size_t count) {
    for (size_t i = 0; i < count; ++i) prefetch(all_.values() + slots[i]);
    double masses[kDrawBlock];
    masses_of(priorities, masses, count);
    for (size_t i = 0; i < count; ++i) {
      if (priorities[i] > max_seen) max_seen = priorities[i];
      changed.mark(slots[i]);
    }
    all_.set(slots, priorities, masses, count);
    if (!greatest_ && !of_pinned_) return;
    for (size_t i = 0; i < count; ++i) mirror(slots[i], priorities[i], masses[i]);
  }

  const double* saved_array(size_t index) const {
    return index == 0 ? all_.values() : all_.masses().leaves();
  }

  void load(size_t first, size_t count, const double* const* arrays) {
    const double *priorities = arrays[0], *masses = arrays[1];
    for (size_t i = 0; i < count; ++i) {
      require(priorities[i] >= 0 && priorities[i] <= max_seen, "a priority is out of range");
      require(priorities[i] == 0 ? masses[i] == 0
                                 : masses[i] >= kLeastPower && masses[i] <= kGreatestPower,
              "a priority's mass is out of range");
    }
    assign(first, priorities, masses, count);
  }

  void clear() {
    all_.clear();
    changed.mark_all();
    if (of_pinned_) of_pinned_->clear();
    if (greatest_) greatest_->clear();
  }

 private:
  double mass_of(double priority) const { return priority > 0 ? power(priority, alpha_) : 0; }

  void masses_of(const double* priorities, double* masses, size_t count) const {
    power(priorities, alpha_, masses, count);
    for (size_t i = 0; i < count; ++i) masses[i] = priorities[i] == 0 ? 0 : masses[i];
  }

  // New steps mostly share one priority, and so one mass.
  double mass_of_new(double priority) {
    if (std::exchange(last_priority_, priority) != priority) last_mass_ = mass_of(priority);
    return last_mass_;
  }

  void assign(size_t first, const double* priorities, const double* masses, size_t count) {
    all_.assign(first, priorities, masses, count);
    if (greatest_) greatest_->assign(first, priorities, count);
    for (size_t i = 0; of_pinned_ && i < count; ++i) mirror(first + i, priorities[i], masses[i]);
  }

  // The priority of a step that comes without one.
  double initial() const {
    if (!greatest_) return max_seen;
    return greatest_->root() > 0 ? greatest_->root() : 1;
  }

  // Keeps the two optional structures in step with a new priority.
  void mirror(Slot slot, double priority, double mass) {
    if (greatest_) greatest_->set(slot, priority);
    if (of_pinned_ && steps_.pinned->contains(slot)) {
      of_pinned_->set(steps_.pinned->rank(slot), priority, mass);
    }
  }

  double alpha_;
  Draw how_;
  bool normalize_over_batch_;
  Priorities all_;
  std::optional<Priorities> of_pinned_;
  std::optional<trees::MaxTree> greatest_;
  double last_priority_ = 0;
  double last_mass_ = 0;
};

}  // namespace ecore::replay

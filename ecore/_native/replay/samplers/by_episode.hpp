// Draws an episode in proportion to (score + floor)**exponent, and then any of its steps.
//
// Layout: an episode's mass sits in a sum tree at the slot of its newest step, so no draw depends
// on how episodes are numbered. All of it is derived from the rows' scores.
// Complexity: O(log n) a draw, an insert or a removal.
#pragma once

#include "replay/samplers/power.hpp"
#include "replay/samplers/sampler.hpp"

namespace ecore::replay {

class EpisodeSampler : public Sampler {
 public:
  static constexpr const char* kKind = "by_episode";

  EpisodeSampler(const Settings& settings, StoredSteps steps)
      : Sampler(steps),
        masses_(steps.table.capacity()),
        floor_(settings.number("floor")),
        exponent_(settings.number("exponent")) {}

  size_t nbytes() const { return masses_.nbytes(); }
  void reserve(const Room& room) { masses_.reserve(room.steps); }
  void clear() { masses_.clear(); }
  bool takes_score(double score) const { return score + floor_ <= greatest_base(exponent_); }

  void check(const DrawOptions& wanted) const {
    if (!wanted.pinned_only && wanted.pinned_rows < 0) return;
    throw std::invalid_argument(
        std::string(wanted.pinned_only ? "pinned_only" : "pinned_fraction") +
        " needs a Uniform or Prioritized channel");
  }

  double mass(Slot slot) const {
    return masses_.get(steps_.episodes->newest(slot)) / steps_.episodes->length(slot);
  }

  void draw(Random& random, const DrawOptions& wanted, int64_t* slots) const {
    propose(random, {}, false, slots, wanted.count);
  }

  bool propose(Random& random, SlotRange, bool, int64_t* slots, size_t count) const {
    draw_by_mass(random, masses_, Draw::independent, slots, count);
    for (size_t i = 0; i < count; ++i) {
      slots[i] = steps_.episodes->draw(random, slots[i], Among::episode);
    }
    return true;
  }

  void on_insert(Slot slot, std::optional<double>) {
    move_mass(steps_.episodes->before(slot), slot);
  }

  void on_remove(Slot slot) {
    if (steps_.episodes->newest(slot) == slot) move_mass(slot, steps_.episodes->before(slot));
  }

  void load(size_t first, size_t count, const double* const*) {
    for (Slot slot = first; slot < first + count; ++slot) {
      masses_.set(slot, steps_.episodes->newest(slot) == slot ? mass_of(slot) : 0);
    }
  }

 private:
  void move_mass(Slot from, Slot to) {
    if (from != kNoSlot) masses_.set(from, 0);
    if (to != kNoSlot) masses_.set(to, mass_of(to));
  }

  // A score of 0 gets the least mass. Such an episode then loses to any other, and is drawn
  // uniformly when all scores are 0.
  double mass_of(Slot slot) const {
    const Column& scores = steps_.columns[steps_.options.score_column];
    const double base = scores.get<double>(steps_.table.row(slot)) + floor_;
    return base > 0 ? power(base, exponent_) : kLeastPower;
  }

  SumTree masses_;
  double floor_, exponent_;
};

}  // namespace ecore::replay

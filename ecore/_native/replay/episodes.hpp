// Which stored steps belong to which episode: for hindsight goals, and for drawing by episode.
//
// Layout: each episode lists its stored slots in order, and each slot knows its episode and its
// place in that list. An episode's mass sits in a sum tree at the slot of its newest step, so no
// draw depends on how episodes are numbered.
// Invariant: an episode keeps its remaining steps together when one in the middle is evicted.
// Complexity: amortised O(1) to add a step or remove an episode's oldest, else O(its length).
#pragma once

#include <optional>
#include <vector>

#include "paged_array.hpp"
#include "replay/draws.hpp"
#include "replay/step.hpp"

namespace ecore::replay {

enum class Goal { future, final, episode };

class Episodes {
 public:
  Episodes(size_t capacity, bool weighted) : places_(capacity) {
    if (weighted) masses_.emplace(capacity);
  }

  size_t nbytes() const {
    return places_.nbytes() + places_.size() * sizeof(Slot) + episodes_.size() * sizeof(Episode) +
           (masses_ ? masses_->nbytes() : 0);
  }

  Slot newest(Slot slot) const { return episodes_[places_[slot].episode].slots.back(); }

  // Makes `slot` the newest step of the episode of `sibling`, or of a new one if that is kNoSlot.
  void add(Slot slot, Slot sibling, double mass) {
    places_.grow(slot + 1);
    const uint32_t id = sibling == kNoSlot ? new_episode() : places_[sibling].episode;
    std::vector<Slot>& slots = episodes_[id].slots;
    if (masses_ && !slots.empty()) masses_->set(slots.back(), 0);
    if (masses_) masses_->set(slot, mass);
    places_[slot] = {id, static_cast<uint32_t>(slots.size())};
    slots.push_back(slot);
  }

  void remove(Slot slot) {
    const Place place = places_[slot];
    Episode& episode = episodes_[place.episode];
    const bool was_newest = episode.slots.back() == slot;
    for (uint32_t i = place.index; i > episode.begin; --i) put(episode, i, episode.slots[i - 1]);
    ++episode.begin;
    if (masses_ && was_newest) {
      if (episode.size() > 0) masses_->set(episode.slots.back(), masses_->get(slot));
      masses_->set(slot, 0);
    }
    if (episode.size() == 0) {
      episode = {};
      free_.push_back(place.episode);
    } else if (episode.begin > episode.size()) {
      compact(episode);
    }
  }

  // Draws episodes by mass, and then a step within each.
  void draw(Random& random, int64_t* slots, size_t count) const {
    draw_by_mass(random, *masses_, Draw::independent, slots, count);
    for (size_t i = 0; i < count; ++i) slots[i] = draw_goal(random, slots[i], Goal::episode);
  }

  // A step of the same episode.
  Slot draw_goal(Random& random, Slot slot, Goal strategy) const {
    const Place place = places_[slot];
    const Episode& episode = episodes_[place.episode];
    if (strategy == Goal::final) return episode.slots.back();
    const size_t first = strategy == Goal::future ? place.index : episode.begin;
    return episode.slots[first + random.below(episode.slots.size() - first)];
  }

  void clear() {
    places_.clear();
    episodes_ = std::vector<Episode>();
    free_ = std::vector<uint32_t>();
    if (masses_) masses_->clear();
  }

 private:
  struct Place {
    uint32_t episode;
    uint32_t index;
  };

  struct Episode {
    std::vector<Slot> slots;
    uint32_t begin = 0;  // Those before it were evicted.

    size_t size() const { return slots.size() - begin; }
  };

  uint32_t new_episode() {
    if (free_.empty()) {
      episodes_.emplace_back();
      return episodes_.size() - 1;
    }
    const uint32_t id = free_.back();
    free_.pop_back();
    return id;
  }

  void put(Episode& episode, uint32_t index, Slot slot) {
    episode.slots[index] = slot;
    places_[slot].index = index;
  }

  // Keeps an endless episode's list from growing for ever.
  void compact(Episode& episode) {
    const size_t size = episode.size();
    for (uint32_t i = 0; i < size; ++i) put(episode, i, episode.slots[episode.begin + i]);
    episode.slots.resize(size);
    episode.begin = 0;
  }

  PagedArray<Place> places_;
  std::vector<Episode> episodes_;
  std::vector<uint32_t> free_;
  std::optional<SumTree> masses_;
};

}  // namespace ecore::replay

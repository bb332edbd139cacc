// Which stored steps belong to which episode: for hindsight goals, and for drawing by episode.
//
// Layout: each episode lists its stored slots in order, and each slot knows its episode and its
// place in that list.
// Invariant: an episode keeps its remaining steps together when one in the middle is evicted.
// Complexity: amortised O(1) to add a step or remove an episode's oldest, else O(its length).
#pragma once

#include "base/list_pool.hpp"
#include "base/paged_array.hpp"
#include "base/random.hpp"
#include "replay/policies/policy.hpp"
#include "replay/step_table.hpp"

namespace ecore::replay {

// Some steps of an episode: those from a given one on, the last, or all.
enum class Among { future, final, episode };

class Episodes : public Policy {
 public:
  explicit Episodes(const StepTable& table)
      : table_(table),
        places_(table.capacity()),
        episodes_(table.capacity()),
        free_(table.capacity()) {}

  size_t nbytes() const {
    return places_.nbytes() + pool_.nbytes() + episodes_.nbytes() + free_.nbytes();
  }

  Slot newest(Slot slot) const { return episodes_[places_[slot].episode].slots.back(); }
  size_t length(Slot slot) const { return episodes_[places_[slot].episode].size(); }

  // The stored step before this one in its episode, or kNoSlot.
  Slot before(Slot slot) const {
    const Place place = places_[slot];
    const Episode& episode = episodes_[place.episode];
    return place.index > episode.begin ? episode.slots[place.index - 1] : kNoSlot;
  }

  // The inserts may go on with one stored episode, and start any number of new ones.
  void reserve(const Room& room) {
    places_.reserve(room.steps);
    episodes_.reserve(episodes_.size() + room.inserts);
    free_.reserve(episodes_.size() + room.inserts);
    pool_.reserve_pushes(room.inserts);
  }

  void on_insert(Slot slot) {
    add(slot, table_[slot].is(kFirst) ? kNoSlot : table_[slot].previous);
  }

  // Makes `slot` the newest step of the episode of `sibling`, or of a new one if that is kNoSlot.
  void add(Slot slot, Slot sibling) {
    places_.grow(slot + 1);
    const uint32_t id = sibling == kNoSlot ? new_episode() : places_[sibling].episode;
    List<Slot>& slots = episodes_[id].slots;
    pool_.make_room(slots);
    places_[slot] = {id, slots.size};
    slots.push_back(slot);
  }

  void on_remove(Slot slot) {
    const Place place = places_[slot];
    Episode& episode = episodes_[place.episode];
    for (uint32_t i = place.index; i > episode.begin; --i) put(episode, i, episode.slots[i - 1]);
    ++episode.begin;
    if (episode.size() == 0) {
      pool_.release(episode.slots);
      episode = {};
      free_.push_back(place.episode);
    } else if (episode.begin > episode.size()) {
      compact(episode);
    }
  }

  // Draws a step of the same episode.
  Slot draw(Random& random, Slot slot, Among among) const {
    const Place place = places_[slot];
    const Episode& episode = episodes_[place.episode];
    if (among == Among::final) return episode.slots.back();
    const size_t first = among == Among::future ? place.index : episode.begin;
    return episode.slots[first + random.below(episode.slots.size - first)];
  }

  void clear() {
    places_.clear();
    episodes_.clear();
    free_.clear();
    pool_ = {};
  }

 private:
  struct Place {
    uint32_t episode;
    uint32_t index;
  };

  struct Episode {
    List<Slot> slots;
    uint32_t begin;  // The steps before this index were evicted.

    size_t size() const { return slots.size - begin; }
  };

  uint32_t new_episode() {
    if (free_.empty()) {
      episodes_.push_back({});
      return episodes_.size() - 1;
    }
    return free_.pop_back();
  }

  void put(Episode& episode, uint32_t index, Slot slot) {
    episode.slots[index] = slot;
    places_[slot].index = index;
  }

  // Keeps an endless episode's list from growing for ever.
  void compact(Episode& episode) {
    const size_t size = episode.size();
    for (uint32_t i = 0; i < size; ++i) put(episode, i, episode.slots[episode.begin + i]);
    episode.slots.size = size;
    episode.begin = 0;
  }

  const StepTable& table_;
  PagedArray<Place> places_;
  PagedArray<Episode> episodes_;
  PagedArray<uint32_t> free_;
  ListPool<Slot> pool_;
};

}  // namespace ecore::replay

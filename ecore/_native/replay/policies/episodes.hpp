// Which stored steps belong to which episode: for hindsight goals, and for drawing by episode.
//
// Layout: each episode lists its slots in order, and each slot knows its episode and its place in
// that list. A step that is evicted from the middle leaves a hole. The list is also a Fenwick tree
// that counts its holes, so that the k-th remaining step is found without a scan.
// Invariants: a list's last entry is a stored step, and at least half of its entries are. No draw
// depends on where the holes are, so a loaded buffer, which has none, draws the same steps.
// Complexity: amortised O(1) a step in an episode without holes, and else O(log its length).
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

  Slot newest(Slot slot) const { return episodes_[places_[slot].episode].entries.back().slot; }
  size_t length(Slot slot) const { return episodes_[places_[slot].episode].size(); }

  // How many stored steps come before this one in its episode.
  size_t place_of(Slot slot) const {
    const Place place = places_[slot];
    const Episode& episode = episodes_[place.episode];
    return episode.rank_of(place.index) - episode.begin;
  }

  // The step at that place in the episode of `slot`. The place must be below the episode's length.
  Slot at_place(Slot slot, size_t place) const {
    const Episode& episode = episodes_[places_[slot].episode];
    return episode.with_rank(episode.begin + place);
  }

  // The stored step before this one in its episode, or kNoSlot.
  Slot before(Slot slot) const {
    const size_t place = place_of(slot);
    return place > 0 ? at_place(slot, place - 1) : kNoSlot;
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
    Episode& episode = episodes_[id];
    pool_.make_room(episode.entries);
    const size_t index = episode.entries.size;
    places_[slot] = {id, episode.entries.size};
    const size_t holes = episode.holes - episode.holes_before(index & (index + 1));
    episode.entries.push_back({slot, static_cast<uint32_t>(holes)});
  }

  void on_remove(Slot slot) {
    const Place place = places_[slot];
    Episode& episode = episodes_[place.episode];
    List<Entry>& entries = episode.entries;
    if (episode.size() == 1) {
      pool_.release(entries);
      episode = {};
      free_.push_back(place.episode);
      return;
    }
    if (place.index == episode.begin) {
      ++episode.begin;
    } else {
      entries[place.index].slot = kNoSlot;
      for (size_t i = place.index; i < entries.size; i |= i + 1) ++entries[i].holes;
      for (++episode.holes; entries.back().slot == kNoSlot; --entries.size) --episode.holes;
    }
    if (entries.size > 2 * episode.size()) compact(episode);
  }

  // Draws a step of the same episode.
  Slot draw(Random& random, Slot slot, Among among) const {
    if (among == Among::final) return newest(slot);
    const size_t first = among == Among::future ? place_of(slot) : 0;
    return at_place(slot, first + random.below(length(slot) - first));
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

  struct Entry {
    Slot slot;       // kNoSlot for a hole.
    uint32_t holes;  // Entry i counts those from index i & (i + 1) up to itself.
  };

  // An entry's rank is the number of entries before it that are not holes.
  struct Episode {
    List<Entry> entries;
    uint32_t begin;  // The steps before this index were evicted, but do not count as holes.
    uint32_t holes;

    size_t size() const { return entries.size - begin - holes; }
    size_t rank_of(size_t index) const { return index - holes_before(index); }

    size_t holes_before(size_t index) const {
      size_t count = 0;
      for (; holes > 0 && index > 0; index &= index - 1) count += entries[index - 1].holes;
      return count;
    }

    Slot with_rank(size_t rank) const {
      if (holes == 0) return entries[rank].slot;
      size_t index = 0;
      for (size_t span = size_t{1} << bits_for(entries.size); span > 0; span /= 2) {
        if (index + span > entries.size) continue;
        const size_t steps = span - entries[index + span - 1].holes;
        if (steps <= rank) index += span, rank -= steps;
      }
      return entries[index].slot;
    }
  };

  uint32_t new_episode() {
    if (free_.empty()) {
      episodes_.push_back({});
      return episodes_.size() - 1;
    }
    return free_.pop_back();
  }

  // Keeps an endless episode's list from growing for ever.
  void compact(Episode& episode) {
    uint32_t size = 0;
    for (size_t i = episode.begin; i < episode.entries.size; ++i) {
      const Slot slot = episode.entries[i].slot;
      if (slot == kNoSlot) continue;
      places_[slot].index = size;
      episode.entries[size++] = {slot, 0};
    }
    episode.entries.size = size;
    episode.begin = episode.holes = 0;
  }

  const StepTable& table_;
  PagedArray<Place> places_;
  PagedArray<Episode> episodes_;
  PagedArray<uint32_t> free_;
  ListPool<Entry> pool_;
};

}  // namespace ecore::replay

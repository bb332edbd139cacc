// The edges (state, action, next state) of a graph memory, linked in both directions.
//
// Layout: each state has three unordered lists. `arrivals` holds the statistics of the edges into
// it, side by side, so that a backup reads them in one pass. `departures` points at the arrivals of
// its successors. `endings` holds its terminal edges, at most one per action.
//
// Invariant: an arrival and its departure hold each other's index, as `twin`.
//
// Complexity: finding an edge scans the shorter of the two lists that could hold it, so a hub
// costs nothing to its small neighbours. Adding or removing a found edge is O(1).
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/list_pool.hpp"
#include "base/paged_array.hpp"

namespace ecore::episodic {

// How often an edge was taken, and what it paid on average.
struct Tally {
  double count = 0;
  double reward = 0;

  void merge(const Tally& other) {
    count += other.count;
    reward += (other.reward - reward) * (other.count / count);
  }
};

struct Arrival {
  uint32_t source, action, twin;
  Tally tally;
};

struct Departure {
  uint32_t target, action, twin;
};

struct Ending {
  uint32_t action;
  Tally tally;
};

class EdgeLists {
 public:
  explicit EdgeLists(size_t capacity)
      : arrivals_(capacity), departures_(capacity), endings_(capacity) {}

  size_t size() const { return size_; }
  size_t nbytes() const { return arrivals_.nbytes() + departures_.nbytes() + endings_.nbytes(); }

  void grow(size_t states) {
    arrivals_.lists.grow(states);
    departures_.lists.grow(states);
    endings_.lists.grow(states);
  }

  // After this, one new edge cannot fail, and nor can endings whose lists take this many items.
  void reserve(size_t ending_items) {
    arrivals_.pool.reserve_pushes(1);
    departures_.pool.reserve_pushes(1);
    endings_.pool.reserve(ending_items);
  }

  void clear() {
    arrivals_.clear();
    departures_.clear();
    endings_.clear();
    size_ = 0;
  }

  List<const Arrival> arrivals(uint32_t state) const { return arrivals_.view(state); }
  List<const Departure> departures(uint32_t state) const { return departures_.view(state); }
  List<const Ending> endings(uint32_t state) const { return endings_.view(state); }
  const void* arrivals_address(uint32_t state) const { return &arrivals_.lists[state]; }
  const Tally& tally(const Departure& edge) const { return arrivals(edge.target)[edge.twin].tally; }

  // The tally of an edge, which is created with a count of 0 if it is new.
  Tally& edge(uint32_t source, uint32_t action, uint32_t target) {
    auto& departures = departures_.lists[source];
    auto& arrivals = arrivals_.lists[target];
    if (departures.size <= arrivals.size) {
      for (const Departure& edge : departures)
        if (edge.target == target && edge.action == action) return arrivals[edge.twin].tally;
    } else {
      for (Arrival& edge : arrivals)
        if (edge.source == source && edge.action == action) return edge.tally;
    }
    // Both come first, so that running out of memory leaves no half of an edge.
    departures_.pool.make_room(departures);
    arrivals_.pool.make_room(arrivals);
    ++size_;
    departures.push_back({target, action, arrivals.size});
    return arrivals.push_back({source, action, departures.size - 1, {}}).tally;
  }

  // The same for the terminal edge of an action.
  Tally& ending(uint32_t source, uint32_t action) {
    auto& endings = endings_.lists[source];
    for (Ending& edge : endings)
      if (edge.action == action) return edge.tally;
    endings_.pool.make_room(endings);
    ++size_;
    return endings.push_back({action, {}}).tally;
  }

  // Removes every edge that leaves `state`, loops included.
  void remove_outgoing(uint32_t state) {
    const auto& departures = departures_.lists[state];
    while (departures.size > 0)
      unlink(state, departures.size - 1, departures.back().target, departures.back().twin);
    size_ -= endings_.lists[state].size;
    endings_.pool.release(endings_.lists[state]);
  }

  // Removes every edge into `state`, after showing it to `on_edge`, which may add endings.
  template <class OnEdge>
  void remove_incoming(uint32_t state, OnEdge on_edge) {
    const auto& arrivals = arrivals_.lists[state];
    while (arrivals.size > 0) {
      on_edge(arrivals.back());
      unlink(arrivals.back().source, arrivals.back().twin, state, arrivals.size - 1);
    }
  }

 private:
  template <class Edge>
  struct ListPerState {
    PagedArray<List<Edge>> lists;
    ListPool<Edge> pool;

    explicit ListPerState(size_t capacity) : lists(capacity) {}
    size_t nbytes() const { return lists.nbytes() + pool.nbytes(); }

    List<const Edge> view(uint32_t state) const {
      return {lists[state].items, lists[state].size, lists[state].room};
    }

    void clear() {
      lists.clear();
      pool = {};
    }
  };

  // Fills each half's place with the last of its list, and tells that one's twin.
  void unlink(uint32_t source, uint32_t departure, uint32_t target, uint32_t arrival) {
    auto& departures = departures_.lists[source];
    auto& arrivals = arrivals_.lists[target];
    const Departure last_departure = departures[departure] = departures.back();
    arrivals_.lists[last_departure.target][last_departure.twin].twin = departure;
    const Arrival last_arrival = arrivals[arrival] = arrivals.back();
    if (arrival + 1 < arrivals.size)  // Else its twin's place has just been given away.
      departures_.lists[last_arrival.source][last_arrival.twin].twin = arrival;
    --departures.size;
    --arrivals.size;
    --size_;
    departures_.pool.shrink(departures);
    arrivals_.pool.shrink(arrivals);
  }

  ListPerState<Arrival> arrivals_;
  ListPerState<Departure> departures_;
  ListPerState<Ending> endings_;
  size_t size_ = 0;
};

}  // namespace ecore::episodic

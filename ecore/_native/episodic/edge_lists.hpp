// The edges (state, action, next state) of a graph memory, linked in both directions.
//
// Layout: each state has three unordered arrays. `arrivals` holds the statistics of the edges into
// it, side by side, so that a backup reads them in one pass. `departures` points at the arrivals of
// its successors. `endings` holds its terminal edges, at most one per action.
//
// Invariant: an arrival and its departure hold each other's index, as `twin`.
//
// Complexity: finding an edge scans the shorter of the two arrays that could hold it, so a hub
// costs nothing to its small neighbours. Adding or removing a found edge is O(1).
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

namespace ecore {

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
  size_t size() const { return size_; }
  size_t nbytes() const { return states_.size() * sizeof(Lists) + list_bytes_; }

  void grow(size_t states) {
    if (states > states_.size()) states_.resize(states);
  }

  const std::vector<Arrival>& arrivals(uint32_t state) const { return states_[state].arrivals; }
  const std::vector<Ending>& endings(uint32_t state) const { return states_[state].endings; }
  const std::vector<Departure>& departures(uint32_t state) const {
    return states_[state].departures;
  }
  const Tally& tally(const Departure& edge) const {
    return states_[edge.target].arrivals[edge.twin].tally;
  }

  // The tally of an edge, which is created with a count of 0 if it is new.
  Tally& edge(uint32_t source, uint32_t action, uint32_t target) {
    auto& departures = states_[source].departures;
    auto& arrivals = states_[target].arrivals;
    if (departures.size() <= arrivals.size()) {
      for (const Departure& edge : departures)
        if (edge.target == target && edge.action == action) return arrivals[edge.twin].tally;
    } else {
      for (Arrival& edge : arrivals)
        if (edge.source == source && edge.action == action) return edge.tally;
    }
    // Both reservations come first, so that running out of memory leaves no half of an edge.
    make_room(departures);
    make_room(arrivals);
    departures.push_back({target, action, uint32_t(arrivals.size())});
    arrivals.push_back({source, action, uint32_t(departures.size() - 1), {}});
    ++size_;
    return arrivals.back().tally;
  }

  // The same for the terminal edge of an action.
  Tally& ending(uint32_t source, uint32_t action) {
    auto& endings = states_[source].endings;
    for (Ending& edge : endings)
      if (edge.action == action) return edge.tally;
    make_room(endings);
    endings.push_back({action, {}});
    ++size_;
    return endings.back().tally;
  }

  // Removes every edge that leaves `state`, loops included.
  void remove_outgoing(uint32_t state) {
    Lists& lists = states_[state];
    while (!lists.departures.empty()) {
      const Departure edge = lists.departures.back();
      unlink(state, uint32_t(lists.departures.size() - 1), edge.target, edge.twin);
    }
    size_ -= lists.endings.size();
    release(lists.departures);
    release(lists.endings);
  }

  // Removes every edge into `state`, after showing it to `on_edge`, which may add endings.
  template <class OnEdge>
  void remove_incoming(uint32_t state, OnEdge on_edge) {
    auto& arrivals = states_[state].arrivals;
    while (!arrivals.empty()) {
      const Arrival edge = arrivals.back();
      on_edge(edge);
      unlink(edge.source, edge.twin, state, uint32_t(arrivals.size() - 1));
    }
    release(arrivals);
  }

 private:
  struct Lists {
    std::vector<Arrival> arrivals;
    std::vector<Departure> departures;
    std::vector<Ending> endings;
  };

  // Fills each half's place with the last of its array, and tells that one's twin.
  void unlink(uint32_t source, uint32_t departure, uint32_t target, uint32_t arrival) {
    auto& departures = states_[source].departures;
    auto& arrivals = states_[target].arrivals;
    const Departure last_departure = departures[departure] = departures.back();
    states_[last_departure.target].arrivals[last_departure.twin].twin = departure;
    const Arrival last_arrival = arrivals[arrival] = arrivals.back();
    if (arrival + 1 < arrivals.size())
      states_[last_arrival.source].departures[last_arrival.twin].twin = arrival;
    departures.pop_back();
    arrivals.pop_back();
    --size_;
    trim(departures);
    trim(arrivals);
  }

  template <class Edge>
  void make_room(std::vector<Edge>& list) {
    if (list.size() == list.capacity()) reallocate(list, list.empty() ? 1 : 2 * list.size());
  }

  // A long-lived state must not keep the room of neighbours that were evicted long ago.
  template <class Edge>
  void trim(std::vector<Edge>& list) {
    if (list.capacity() >= 16 && list.size() <= list.capacity() / 4)
      reallocate(list, 2 * list.size());
  }

  template <class Edge>
  void release(std::vector<Edge>& list) {
    list_bytes_ -= list.capacity() * sizeof(Edge);
    std::vector<Edge>().swap(list);
  }

  template <class Edge>
  void reallocate(std::vector<Edge>& list, size_t capacity) {
    std::vector<Edge> moved;
    moved.reserve(capacity);
    moved.assign(list.begin(), list.end());
    list_bytes_ += (moved.capacity() - list.capacity()) * sizeof(Edge);
    list.swap(moved);
  }

  std::deque<Lists> states_;  // Grows without moving, so no call stalls.
  size_t size_ = 0;
  size_t list_bytes_ = 0;
};

}  // namespace ecore

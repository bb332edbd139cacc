// Which actions of a graph memory are open, that is, still lead to something untried.
//
// The edges that first found each state form a forest. An action is open while it is untried, or
// while a state that it found has an open action. Any other outcome (an ending, a loop, a state
// found by another route) opens nothing, so an agent that follows open actions never circles.
//
// Layout: per state, the edge that found it and its number of open actions; per action, its number
// of `leads`: 1 for being untried, plus 1 for each open state that it found.
//
// Complexity: a change climbs the forest only while it opens or closes whole states. In a
// deterministic task a state closes once, so a step is O(1) amortised.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/paged_array.hpp"

namespace ecore::episodic {

class Frontier {
 public:
  Frontier(size_t capacity, size_t num_actions)
      : num_actions_(num_actions), nodes_(capacity), leads_(capacity * num_actions) {}

  size_t nbytes() const { return nodes_.nbytes() + leads_.nbytes(); }

  void grow(size_t states) {
    nodes_.grow(states);
    leads_.grow(states * num_actions_);
  }

  void clear() {
    nodes_.clear();
    leads_.clear();
  }

  bool is_open(uint32_t state, uint32_t action) const {
    return leads_[state * num_actions_ + action] > 0;
  }
  bool has_finder(uint32_t state) const { return nodes_[state].finder != kNone; }
  bool was_found_by(uint32_t state, uint32_t source, uint32_t action) const {
    return nodes_[state].finder == source && nodes_[state].action == action;
  }

  // Makes `state` a root with every action untried. Nothing may be linked to it.
  void reset(uint32_t state) {
    nodes_[state] = {kNone, 0, uint32_t(num_actions_)};
    std::fill_n(&leads_[state * num_actions_], num_actions_, 1);
  }

  // To be called once per action, at its first try.
  void mark_tried(uint32_t state, uint32_t action) { drop_lead(state, action); }

  // Records the edge that found `state`, which must be a root.
  void attach(uint32_t state, uint32_t source, uint32_t action) {
    nodes_[state].finder = source;
    nodes_[state].action = action;
    if (nodes_[state].open_actions > 0) add_lead(source, action);
  }

  // Makes `state` a root again.
  void detach(uint32_t state) {
    const Node node = nodes_[state];
    nodes_[state].finder = kNone;
    if (node.finder != kNone && node.open_actions > 0) drop_lead(node.finder, node.action);
  }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Node {
    uint32_t finder, action, open_actions;
  };

  void add_lead(uint32_t state, uint32_t action) {
    while (state != kNone && leads_[state * num_actions_ + action]++ == 0 &&
           nodes_[state].open_actions++ == 0) {
      action = nodes_[state].action;
      state = nodes_[state].finder;
    }
  }

  void drop_lead(uint32_t state, uint32_t action) {
    while (state != kNone && --leads_[state * num_actions_ + action] == 0 &&
           --nodes_[state].open_actions == 0) {
      action = nodes_[state].action;
      state = nodes_[state].finder;
    }
  }

  size_t num_actions_;
  PagedArray<Node> nodes_;
  PagedArray<uint32_t> leads_;
};

}  // namespace ecore::episodic

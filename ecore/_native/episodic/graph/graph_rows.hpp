// A state graph as plain rows, for files and for inspection.
//
// Layout: an edge is a row of links, [source, action, target, discovery], and a row of tallies,
// [count, mean reward]. The target of a terminal edge is -1. A state's values are one row of Q,
// with NaN for unknown, and its U. Tries, open actions and the queue follow from these.
//
// Invariant: a state's edges come out sorted by action and target, so equal graphs give equal rows
// whatever their history. Loading trusts nothing, and throws invalid_argument at the first fault.
//
// Complexity: O(degree log degree) per state.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "episodic/graph/state_graph.hpp"

namespace ecore::episodic {

inline size_t count_edges(const StateGraph& graph, const int64_t* states, size_t count) {
  size_t total = 0;
  for (size_t i = 0; i < count; ++i)
    total += graph.edges().departures(states[i]).size + graph.edges().endings(states[i]).size;
  return total;
}

// Writes the `count_edges` edges that leave these states.
inline void export_edges(const StateGraph& graph, const int64_t* states, size_t count,
                         int32_t* links, double* tallies) {
  struct Edge {
    int32_t action, target;
    Tally tally;
  };
  std::vector<Edge> edges;
  for (size_t i = 0; i < count; ++i) {
    const auto state = uint32_t(states[i]);
    edges.clear();
    for (const Ending& edge : graph.edges().endings(state))
      edges.push_back({int32_t(edge.action), -1, edge.tally});
    for (const Departure& edge : graph.edges().departures(state))
      edges.push_back({int32_t(edge.action), int32_t(edge.target), graph.edges().tally(edge)});
    std::sort(edges.begin(), edges.end(), [](const Edge& a, const Edge& b) {
      return std::tie(a.action, a.target) < std::tie(b.action, b.target);
    });
    for (const Edge& edge : edges) {
      *links++ = int32_t(state);
      *links++ = edge.action;
      *links++ = edge.target;
      *links++ = edge.target >= 0 && graph.frontier().was_found_by(edge.target, state, edge.action);
      *tallies++ = edge.tally.count;
      *tallies++ = edge.tally.reward;
    }
  }
}

inline void export_passed(const StateGraph& graph, const int64_t* states, size_t count,
                          double* passed) {
  for (size_t i = 0; i < count; ++i) passed[i] = StateGraph::or_nan(graph.passed(states[i]));
}

namespace graph_rows {

// Far beyond any sum of permitted rewards, and far below overflow.
inline bool is_moderate(double value) { return std::abs(value) <= 1e200; }

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

}  // namespace graph_rows

// An empty graph is filled with its states, then all its edges, and then each state's values.
inline void import_states(StateGraph& graph, size_t count) {
  graph.reserve_states(count);
  for (size_t state = 0; state < count; ++state) graph.place(uint32_t(state));
}

inline void import_edges(StateGraph& graph, const int32_t* links, const double* tallies,
                         size_t count) {
  using namespace graph_rows;
  for (; count > 0; --count, links += 4, tallies += 2) {
    const auto source = uint32_t(links[0]), action = uint32_t(links[1]);
    const auto target = uint32_t(links[2]), discovery = uint32_t(links[3]);
    const Tally tally{tallies[0], tallies[1]};
    const bool terminal = target == StateGraph::kTerminal;
    require(source < graph.size() && (terminal || target < graph.size()),
            "an edge names a state that does not exist");
    require(action < graph.num_actions(), "an edge's action is out of range");
    require(tally.count >= 1 && tally.count == std::floor(tally.count) &&
                tally.count + graph.tries(source)[action] <= 0x1p53,
            "an edge's count is out of range");
    require(is_moderate(tally.reward), "an edge's reward is out of range");
    require(discovery == 0 || (discovery == 1 && !terminal && target != source &&
                               !graph.frontier().has_finder(target)),
            "an edge cannot have been the first to find its target");
    require(graph.link(source, action, target, tally, discovery), "an edge is there twice");
  }
}

inline void import_values(StateGraph& graph, const int64_t* states, size_t count, const double* q,
                          const double* passed) {
  using namespace graph_rows;
  std::vector<double> row(graph.num_actions());
  const bool expected = graph.backup() == Backup::expected;
  for (size_t i = 0; i < count; ++i, ++passed) {
    const auto state = uint32_t(states[i]);
    for (size_t action = 0; action < row.size(); ++action, ++q) {
      const bool tried = graph.tries(state)[action] > 0;
      require(std::isnan(*q) ? !(tried && expected) : tried && is_moderate(*q),
              "an action's value does not fit its edges");
      row[action] = std::isnan(*q) ? StateGraph::kUnknown : *q;
    }
    require(std::isnan(*passed) ? !expected : is_moderate(*passed),
            "a state's passed value is out of range");
    graph.assign(state, row.data(), std::isnan(*passed) ? StateGraph::kUnknown : *passed);
  }
}

}  // namespace ecore::episodic

// Chooses the slots of a batch, their importance weights, and their hindsight goals.
//
// A refused draw throws std::invalid_argument and leaves the random stream as it was.
// Complexity: O(1) a uniform draw, and O(log n) a weighted one.
#pragma once

#include <stdexcept>
#include <string>

#include "replay/buffer.hpp"

namespace ecore::replay {

[[noreturn]] inline void refuse_distinct(size_t count, size_t available) {
  throw std::invalid_argument("batch_size must be at most " + std::to_string(available) +
                              ", the number of distinct steps that can be drawn, got " +
                              std::to_string(count));
}

inline void draw_prioritized(Buffer& buffer, Channel& channel, bool pinned_only, int64_t* indices,
                             size_t count) {
  SumTree& masses = channel.priorities(pinned_only).masses();
  if (masses.root() == 0) throw std::invalid_argument("cannot sample: every priority is 0");
  if (channel.options.draw != Draw::distinct) {
    return draw_by_mass(buffer.random, masses, channel.options.draw, indices, count);
  }
  Random random = buffer.random;
  const size_t found = draw_distinct(random, masses, indices, count);
  if (found < count) refuse_distinct(count, found);
  buffer.random = random;
}

inline void require_steps(const Buffer& buffer, bool pinned_only) {
  if (pinned_only && buffer.num_pinned() == 0) {
    throw std::invalid_argument("cannot sample with pinned_only: no step is pinned");
  }
  if (buffer.table.size() > 0) return;
  throw std::invalid_argument(buffer.num_waiting() == 0
                                  ? "cannot sample from an empty buffer"
                                  : "cannot sample from an empty buffer: its steps are waiting "
                                    "for their episodes to end");
}

// `weights` may be null.
inline void draw(Buffer& buffer, size_t index, bool pinned_only, double beta, int64_t* slots,
                 float* weights, size_t count) {
  require_steps(buffer, pinned_only);
  Channel& channel = buffer.channels[index];
  const size_t available = pinned_only ? buffer.num_pinned() : buffer.table.size();
  if (channel.options.draw == Draw::distinct && count > available) {
    refuse_distinct(count, available);
  }
  if (channel.prioritized()) {
    draw_prioritized(buffer, channel, pinned_only, slots, count);
    if (weights) channel.weigh(pinned_only, slots, count, beta, weights);
  } else {
    if (channel.options.sampler == Sampler::episodes) {
      buffer.episodes->draw(buffer.random, slots, count);
    } else {
      draw_uniform(buffer.random, available, channel.options.draw, slots, count);
    }
    if (weights) std::fill_n(weights, count, 1.0f);
  }
  for (size_t i = 0; pinned_only && i < count; ++i) slots[i] = (*buffer.pinned)[slots[i]];
  ++channel.batches;
  buffer.counters.samples += count;
}

// Chooses which of the drawn steps to relabel. For each, gives its position in the batch, its
// slot, and the slot of the step whose outcome becomes its goal. Returns how many.
inline size_t draw_goals(Buffer& buffer, const int64_t* slots, size_t count, int64_t* positions,
                         int64_t* starts, int64_t* goals) {
  size_t chosen = 0;
  for (size_t i = 0; i < count; ++i) {
    positions[chosen] = i;
    chosen += buffer.random.uniform() < buffer.options.relabel_probability;
  }
  for (size_t j = 0; j < chosen; ++j) {
    starts[j] = slots[positions[j]];
    goals[j] = buffer.episodes->draw_goal(buffer.random, starts[j], buffer.options.goal_strategy);
  }
  return chosen;
}

}  // namespace ecore::replay

// Whether a batch's rows bear out the autoreset mode that their buffer was given.
//
// The test is whether a row's obs is the next_obs of an episode that has just ended. A row that
// only resets its environment passes it, and the first step of a new episode does not. Rewards
// prove less, since a wrapper may add to a reset row's zero.
// It reads the buffer as it is before the batch is written, and changes and allocates nothing.
// Complexity: O(1) a row, plus O(obs bytes) for each row that follows the end of an episode.
#pragma once

#include "replay/autoreset.hpp"
#include "replay/buffer.hpp"

namespace ecore::replay {

// Whether the obs of a row is the next_obs of a stored step.
inline bool starts_after_stored(const Buffer& buffer, Slot slot, const Steps& steps, size_t row) {
  const size_t leaves = buffer.options.obs.size();
  const uint8_t* stored = buffer.table.row(slot);
  const uint8_t* plain = buffer.successors.of(stored);
  for (size_t c = 0; c < leaves; ++c) {
    const Column& next_obs = buffer.columns[leaves + c];
    const uint8_t* obs = steps.columns()[c].at(row);
    const bool same = next_obs.frames
                          ? next_obs.frames->equals(next_obs.ids(stored), obs)
                          : std::memcmp(plain + next_obs.offset, obs, next_obs.value_bytes) == 0;
    if (!same) return false;
  }
  return true;
}

// Whether the obs of a row is the next_obs of its environment's row before it in the batch.
inline bool starts_after_previous(const Buffer& buffer, const Steps& steps, size_t row) {
  const size_t leaves = buffer.options.obs.size();
  for (size_t c = 0; c < leaves; ++c) {
    const Input &obs = steps.columns()[c], &next_obs = steps.columns()[leaves + c];
    if (std::memcmp(obs.at(row), next_obs.at(row - steps.width), obs.bytes) != 0) return false;
  }
  return true;
}

// Next step: whether a row will be dropped as a reset, although it starts somewhere else than where
// its environment's episode ended. `ends_are_stored` is false if that episode may be missing.
inline bool drops_a_real_step(const Buffer& buffer, const Steps& steps, bool ends_are_stored) {
  // Where steps seldom follow one another, it means nothing that this one does not.
  if (buffer.counters.cuts > buffer.counters.joins) return false;
  for (size_t row = 0; ends_are_stored && row < std::min(steps.width, steps.count); ++row) {
    const size_t env = steps.env(row);
    if (!only_resets(buffer.streams[env], steps, row)) continue;
    if (buffer.streams[buffer.stream_of(env, steps.pinned)].last == kNoSlot) continue;
    bool follows = false;
    // The episode that ended may be in the environment's pinned stream or in its other one.
    for (size_t stream = env; stream < buffer.streams.size(); stream += buffer.options.num_envs) {
      const Slot last = buffer.streams[stream].last;
      follows |= last != kNoSlot && starts_after_stored(buffer, last, steps, row);
    }
    if (!follows) return true;
  }
  for (size_t row = steps.width; row < steps.count; ++row) {
    if (reports_reset(steps, row - steps.width) && !starts_after_previous(buffer, steps, row)) {
      return true;
    }
  }
  return false;
}

// Watches the batches that are meant to hold only real transitions for a rollout that nobody has
// cleaned: one with reset rows, or under same-step autoreset with reset observations as next_obs.
class RawRolloutSigns {
 public:
  // Whether every row after an episode's end looks so, since the last batch in which one did not.
  bool weigh(const Buffer& buffer, const Steps& steps) {
    const bool next_step = buffer.options.autoreset == Autoreset::next_step;
    for (size_t row = 0; row < steps.count; ++row) {
      Slot last = kNoSlot;
      uint32_t end = 0;
      if (row >= steps.width) {
        end = steps.end_flags(row - steps.width);
      } else if (!buffer.waiting) {
        last = buffer.streams[buffer.stream_of(steps.env(row), steps.pinned)].last;
        if (last != kNoSlot) end = buffer.table[last].flags & (kTerminated | kTruncated);
      }
      // Under same-step autoreset a wrong next_obs does harm only where the target bootstraps.
      if (next_step ? end == 0 : end != kTruncated) continue;
      const bool follows = last != kNoSlot ? starts_after_stored(buffer, last, steps, row)
                                           : starts_after_previous(buffer, steps, row);
      const bool is_blank = steps[kRewardInput].get<float>(row) == 0 && !steps.end_flags(row);
      if (follows && (is_blank || !next_step)) {
        // A truncated episode may end by chance where the next one starts, so it counts for less.
        weight_ += (end & kTerminated ? kEnough : 1);
      } else {
        weight_ = 0;
        // Before a batch's first row, the environments may have been reset by hand.
        if (last == kNoSlot) return false;
      }
    }
    return weight_ >= kEnough;
  }

 private:
  static constexpr size_t kEnough = 2;
  size_t weight_ = 0;
};

}  // namespace ecore::replay

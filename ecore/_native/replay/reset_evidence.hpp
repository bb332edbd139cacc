// Whether a batch's rows bear out the autoreset mode that their buffer was given.
//
// The test is whether a row's obs is the next_obs of an episode that has just ended. A row that
// only resets its environment passes it, and the first step of a new episode does not. Rewards
// prove less, since a wrapper may add to a reset row's zero.
// It reads the buffer as it is before the batch is written, and changes and allocates nothing.
// Complexity: O(1) a row, plus O(obs bytes) for each row that follows the end of an episode.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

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

// Whether the obs of a row is the next_obs of the batch's row `other`.
inline bool is_next_obs_of(const Buffer& buffer, const Steps& steps, size_t row, size_t other) {
  const size_t leaves = buffer.options.obs.size();
  for (size_t c = 0; c < leaves; ++c) {
    const Input &obs = steps.columns()[c], &next_obs = steps.columns()[leaves + c];
    if (std::memcmp(obs.at(row), next_obs.at(other), obs.bytes) != 0) return false;
  }
  return true;
}

// Whether the obs of a row is the next_obs of its environment's row before it in the batch.
inline bool starts_after_previous(const Buffer& buffer, const Steps& steps, size_t row) {
  return is_next_obs_of(buffer, steps, row, row - steps.width);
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
// Clean steps often look so by chance, but raw ones always do. So one row that does not look so
// clears the buffer for good, and a sign counts only where chance can hardly explain it.
class RawRolloutSigns {
 public:
  // Whether the batches so far, with this one, are a raw rollout.
  bool weigh(const Buffer& buffer, const Steps& steps) {
    const bool next_step = buffer.options.autoreset == Autoreset::next_step;
    for (size_t row = 0; row < steps.count && !is_cleared_; ++row) {
      Slot last = kNoSlot;
      if (row < steps.width) {
        if (buffer.waiting) continue;
        last = buffer.streams[buffer.stream_of(steps.env(row), steps.pinned)].last;
        if (last == kNoSlot) continue;
      }
      const uint32_t end = last == kNoSlot ? steps.end_flags(row - steps.width)
                                           : buffer.table[last].flags & (kTerminated | kTruncated);
      // Under same-step autoreset a wrong next_obs does harm only where the target bootstraps.
      if (next_step ? end != 0 : end == kTruncated) {
        is_cleared_ = !(last == kNoSlot ? starts_after_previous(buffer, steps, row)
                                        : starts_after_stored(buffer, last, steps, row));
        if (!next_step) note_start(buffer, steps, row);
      }
      if (next_step) note_reward(buffer, steps, row, end != 0);
    }
    if (is_cleared_) return false;
    return next_step ? reset_rows_ >= kEnoughResetRows && rewarded_rows_ >= kEnoughRewardedRows
                     : num_starts_ == starts_.size();
  }

 private:
  static constexpr size_t kEnoughResetRows = 3, kEnoughRewardedRows = 8, kEnoughStarts = 5;

  // In data whose next_obs is the following obs, only the reward tells an episode's first step from
  // a reset row, and it does so only if ordinary steps have one.
  void note_reward(const Buffer& buffer, const Steps& steps, size_t row, bool is_after_end) {
    const bool is_rewarded = steps[kRewardInput].get<float>(row) != 0;
    if (is_after_end) {
      is_cleared_ |= is_rewarded || steps.end_flags(row);
      reset_rows_ += !is_next_obs_of(buffer, steps, row, row);  // A reset moves somewhere.
    } else if (!steps.end_flags(row)) {
      is_cleared_ |= !is_rewarded;
      ++rewarded_rows_;
    }
  }

  // A policy may well end every episode at one start, or a few. So each start counts only once.
  void note_start(const Buffer& buffer, const Steps& steps, size_t row) {
    size_t hash = 0;
    for (size_t c = 0; c < buffer.options.obs.size(); ++c) {
      const Input& obs = steps.columns()[c];
      const std::string_view bytes(reinterpret_cast<const char*>(obs.at(row)), obs.bytes);
      hash = 31 * hash + std::hash<std::string_view>()(bytes);
    }
    const auto seen = starts_.begin() + num_starts_;
    if (seen != starts_.end() && std::find(starts_.begin(), seen, hash) == seen) {
      starts_[num_starts_++] = hash;
    }
  }

  bool is_cleared_ = false;
  size_t reset_rows_ = 0, rewarded_rows_ = 0, num_starts_ = 0;
  std::array<size_t, kEnoughStarts> starts_{};  // Hashes of the observations.
};

}  // namespace ecore::replay

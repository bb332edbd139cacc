// Autoreset: which rows are real transitions, and what their true successors are.
//
// A final observation from `info` always replaces the next_obs of a row that reset. Without one, an
// environment in next-step mode resets in the row after its episode's end. That row is
//
//   stored, if it has an end flag;
//   dropped, if it starts from the final observation, which its stream keeps as a hash;
//   stored, if it starts elsewhere. step_checks.hpp refuses it unless it is clearly a real step.
//
// ale-py can report a lost life as a termination, and then go on without a reset. The emulator's
// frame number tells the two apart, since it goes back only when the game restarts.
// `env` is always the unpinned stream of the row's environment.
// Complexity: O(1) a row, plus O(obs bytes) at each end of an episode.
#pragma once

#include "replay/observations.hpp"

namespace ecore::replay {

// Whether the row's flags say that its environment resets.
inline bool reports_reset(const Steps& steps, size_t row) {
  const Input& told = steps[kEpisodeEndInput];
  return told ? told.flag(row) : steps.end_flags(row) != 0;
}

// Whether the next row of the same environment can go on with this row's episode.
inline bool leaves_episode_open(const Steps& steps, size_t row) {
  return !steps.end_flags(row) && !reports_reset(steps, row);
}

// Whether a reported reset may turn out to be only a lost life.
inline bool may_be_lost_life(const Steps& steps, size_t row) {
  return steps[kFrameNumberInput] && !steps[kEpisodeEndInput] && !steps[kTruncatedInput].flag(row);
}

inline int64_t frame_number(const Steps& steps, size_t row) {
  return steps[kFrameNumberInput] ? steps[kFrameNumberInput].get<int64_t>(row) : -1;
}

// Whether the row comes just after an episode's end, and has no end flag of its own.
inline bool could_be_reset_row(const Stream& env, const Steps& steps, size_t row) {
  if (env.next_row == kTransition || !steps.has(kMayHoldResets)) return false;
  const bool game_goes_on =
      env.next_row == kResetIfGameRestarted && frame_number(steps, row) > env.frame_number;
  return !game_goes_on && leaves_episode_open(steps, row);
}

// A hash of 0 is an observation that nobody recorded, so any row may start from it.
inline bool starts_from_final_obs(const Stream& env, const Steps& steps, size_t row) {
  return env.final_hash == 0 || env.final_hash == obs_of(steps).hash(row);
}

// Whether the row only resets its environment.
inline bool only_resets(const Stream& env, const Steps& steps, size_t row) {
  return could_be_reset_row(env, steps, row) && env.next_row != kFreshStart &&
         starts_from_final_obs(env, steps, row);
}

// Whether the row's next_obs is from the next episode, if its environment resets in the same step.
inline bool needs_final_obs(const Stream& env, const Steps& steps, size_t row) {
  const bool game_goes_on = 0 <= env.frame_number && env.frame_number < frame_number(steps, row);
  return reports_reset(steps, row) && !(game_goes_on && may_be_lost_life(steps, row));
}

// The inputs that hold the row's true successor.
inline Observations successor(const Stream& env, const Steps& steps, size_t row) {
  const bool replaced = steps[kHasFinalObsInput].flag(row) && needs_final_obs(env, steps, row);
  return replaced ? final_obs_of(steps) : next_obs_of(steps);
}

// What follows a row that reports a reset.
inline NextRow row_after_end(Autoreset mode, const Steps& steps, size_t row) {
  if (mode == Autoreset::same_step) return steps.has(kHasNoInfo) ? kFreshStart : kTransition;
  const bool has_reset_already = steps[kHasFinalObsInput].flag(row) &&
                                 !final_obs_of(steps).equals(row, next_obs_of(steps), row);
  if (has_reset_already) return kTransition;
  if (mode == Autoreset::unstated) return kFreshStart;
  return may_be_lost_life(steps, row) ? kResetIfGameRestarted : kReset;
}

// Notes what a row, whether stored or dropped, says of its environment's next row.
ECORE_INLINE void note_row(Autoreset mode, Stream& env, const Steps& steps, size_t row) {
  if (steps.has(kMayHoldResets)) {
    env.next_row = reports_reset(steps, row) ? row_after_end(mode, steps, row) : kTransition;
    env.final_hash = env.next_row == kTransition ? 0 : next_obs_of(steps).hash(row);
    env.frame_number = frame_number(steps, row);
  } else if (env.next_row == kFreshStart) {
    env.next_row = kTransition, env.final_hash = 0;
  }
}

// The caller is about to reset the environment, so no reset row will come.
inline void end_episode(Stream& stream) { stream = {-1, 0, stream.last, false, kTransition}; }

}  // namespace ecore::replay

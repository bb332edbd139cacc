// Gymnasium's autoreset: which rows are real transitions, and what their true successors are.
//
//   next step: the row after an episode's end only resets its environment, and is dropped.
//   same step: the ending row's next_obs is from the next episode, so its final_obs replaces it.
//
// ale-py can report a lost life as a termination, and then go on without a reset. The emulator's
// frame number tells the two apart, since it goes back only when the game restarts.
// `env` is always the unpinned stream of the row's environment. Complexity: O(1) a row.
#pragma once

#include <string>

#include "replay/steps.hpp"

namespace ecore::replay {

// Whether the row's flags say that its environment resets.
inline bool reports_reset(const Steps& steps, size_t row) {
  const Input& told = steps[kEpisodeEndInput];
  return told ? told.flag(row) : steps.end_flags(row) != 0;
}

// Whether a reported reset may turn out to be only a lost life.
inline bool may_be_lost_life(const Steps& steps, size_t row) {
  return steps[kFrameNumberInput] && !steps[kEpisodeEndInput] && !steps[kTruncatedInput].flag(row);
}

inline int64_t frame_number(const Steps& steps, size_t row) {
  return steps[kFrameNumberInput] ? steps[kFrameNumberInput].get<int64_t>(row) : -1;
}

// Next step: whether the row only resets its environment.
inline bool only_resets(const Stream& env, const Steps& steps, size_t row) {
  if (!steps.may_hold_resets || env.next_row == kTransition) return false;
  return env.next_row == kReset || frame_number(steps, row) <= env.frame_number;
}

// Same step: whether the row's next_obs is from the next episode.
inline bool needs_final_obs(int64_t frame_before, const Steps& steps, size_t row) {
  if (!steps.may_hold_resets || !reports_reset(steps, row)) return false;
  const bool game_goes_on = 0 <= frame_before && frame_before < frame_number(steps, row);
  return !(game_goes_on && may_be_lost_life(steps, row));
}

// Same step: refuses a batch that lacks a final_obs.
inline void require_final_obs(const Steps& steps, const Stream* envs) {
  for (size_t row = 0; row < steps.count; ++row) {
    if (steps[kHasFinalObsInput].flag(row)) continue;
    const int64_t before = row >= steps.width ? frame_number(steps, row - steps.width)
                                              : envs[steps.env(row)].frame_number;
    if (!needs_final_obs(before, steps, row)) continue;
    throw std::invalid_argument(
        "with autoreset='same_step', info['final_obs']" +
        (steps.has_env_axis ? "[" + std::to_string(row % steps.width) + "]" : "") +
        " must hold the last observation of the episode that ended" + steps.place(row) +
        ", but it is missing, and so is 'final_observation': pass the info that the step returned. "
        "Isaac Lab fills it only with cfg.compute_final_obs = True. If next_obs is already the "
        "last observation, or the environment cannot give one, use autoreset='disabled'");
  }
}

// The inputs that hold the row's true successor, one for each obs leaf.
inline const Input* successor(const Options& options, const Stream& env, const Steps& steps,
                              size_t row) {
  const bool replaced =
      steps[kHasFinalObsInput].flag(row) && needs_final_obs(env.frame_number, steps, row);
  return replaced ? steps.inputs.data() + steps.first_final_obs
                  : steps.columns() + options.obs.size();
}

// Notes what a row, whether stored or dropped, says of its environment's next row.
inline void note_row(const Options& options, Stream& env, const Steps& steps, size_t row) {
  if (!steps.may_hold_resets) return;
  const bool resets = options.autoreset == Autoreset::next_step && reports_reset(steps, row) &&
                      !only_resets(env, steps, row);
  env.next_row = !resets                        ? kTransition
                 : may_be_lost_life(steps, row) ? kResetIfGameRestarted
                                                : kReset;
  env.frame_number = frame_number(steps, row);
}

// The caller is about to reset the environment, so no reset row will come.
inline void end_episode(Stream& stream) { stream = {-1, stream.last, false, kTransition}; }

// Follows the environments of a collector whose buffer is in another process, so that a missing
// final_obs is refused there, before any of the batch is sent. It is for same-step autoreset.
class RemoteEnvironments {
 public:
  // The buffer may have seen a game's earlier frames. Starting from the lowest one passes every
  // first row that could be a lost life, and leaves the verdict on it to the buffer.
  void open(size_t num_envs) { envs_.assign(num_envs, Stream{0}); }

  void check(const Steps& steps) const { require_final_obs(steps, envs_.data()); }

  // For rows that have been taken. A row that is tried again must not be compared with itself.
  void note_rows(const Steps& steps) {
    for (size_t row = 0; steps.may_hold_resets && row < steps.count; ++row) {
      envs_[steps.env(row)].frame_number = frame_number(steps, row);
    }
  }

  void note_ending(const Steps& steps) {
    for (size_t lane = 0; lane < steps.width; ++lane) end_episode(envs_[steps.env(lane)]);
  }

 private:
  std::vector<Stream> envs_;
};

}  // namespace ecore::replay

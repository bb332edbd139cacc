// Refuses the rows that may be steps that never happened, given the rows that came before them.
//
// A buffer makes these checks, and so does a collector before it accepts a step. Each has a
// History, which knows about the environment of each row in a batch's first time step:
//
//   const Stream& env(size_t row);           its state
//   bool has_last(size_t row);               whether its last step is known
//   bool is_open(size_t row);                whether that step's episode is still in progress
//   bool follows(size_t row, size_t leaf);   whether a leaf of obs is that step's next_obs
//
// They change nothing, and throw std::invalid_argument.
// Complexity: O(1) a row, plus O(obs bytes) for one that follows an episode's end or shares memory.
#pragma once

#include <string>

#include "replay/autoreset.hpp"

namespace ecore::replay {

// Whether a row's reward, or any element of its vector reward, is not 0.
inline bool has_reward(const Options& options, const Steps& steps, size_t row) {
  for (size_t k = 0; k < options.reward_size(); ++k) {
    if (steps.columns()[options.reward_column].get<float>(row, k) != 0) return true;
  }
  return steps[kRewardInput].get<float>(row) != 0;
}

// Whether a row comes in mid-episode, but does not start where its environment's last row ended.
template <class History>
bool is_cut(History& history, const Steps& steps, size_t row) {
  if (row >= steps.width) {
    const size_t before = row - steps.width;
    return leaves_episode_open(steps, before) &&
           !obs_of(steps).equals(row, next_obs_of(steps), before);
  }
  if (!history.is_open(row)) return false;
  for (size_t leaf = 0; leaf < steps.obs_leaves(); ++leaf) {
    if (!history.follows(row, leaf)) return true;
  }
  return false;
}

template <class History>
class StepChecks {
 public:
  // `cuts_are_rare` is false for a program whose steps seldom follow one another anyway.
  StepChecks(const Options& options, History& history, const Steps& steps, bool cuts_are_rare)
      : options_(options), history_(history), steps_(steps), cuts_are_rare_(cuts_are_rare) {}

  void run() {
    if (!steps_.shared_leaves.empty()) refuse_reused_memory();
    if (!steps_.has(kMayHoldResets) || steps_.count == 0) return;
    if (steps_.count == steps_.width) {
      for (size_t row = 0; (row = next_near_end(row)) < steps_.count; ++row) {
        check(history_.env(row), row);
      }
      return;
    }
    std::vector<Stream> envs(steps_.width);
    for (size_t lane = 0; lane < steps_.width; ++lane) envs[lane] = history_.env(lane);
    for (size_t first = 0; first < steps_.count; first += steps_.width) {
      for (size_t lane = 0; lane < steps_.width; ++lane) {
        check(envs[lane], first + lane);
        note_row(options_.autoreset, envs[lane], steps_, first + lane);
      }
    }
  }

 private:
  // Skips the rows of a single time step for which check() has nothing to do.
  size_t next_near_end(size_t row) const {
    const bool checks_ends = options_.autoreset == Autoreset::same_step;
    for (; row < steps_.width && history_.env(row).next_row == kTransition; ++row) {
      if (checks_ends && reports_reset(steps_, row)) break;
    }
    return row;
  }

  ECORE_INLINE void check(const Stream& env, size_t row) {
    if (options_.autoreset == Autoreset::same_step && needs_final_obs(env, steps_, row) &&
        !steps_.has(kHasNoInfo) && !steps_[kHasFinalObsInput].flag(row)) {
      refuse_missing_final_obs(row);
    }
    if (could_be_reset_row(env, steps_, row) && !steps_.has(kVetted)) check_after_end(env, row);
  }

  void check_after_end(const Stream& env, size_t row) {
    if (options_.autoreset == Autoreset::same_step) {
      if (starts_from_final_obs(env, steps_, row)) refuse_reset_observation(row);
    } else if (has_reward(options_, steps_, row)) {
      return;
    } else if (options_.autoreset == Autoreset::unstated) {
      if (starts_from_final_obs(env, steps_, row)) refuse_reset_row(row);
    } else if (!starts_from_final_obs(env, steps_, row) && !all_were_reset(row)) {
      refuse_unclear_row(row);
    }
  }

  // Another environment that is cut in the same time step shows that the caller reset them all.
  bool all_were_reset(size_t row) {
    const size_t first = row - row % steps_.width;
    for (size_t other = first; other < first + steps_.width && first != reset_at_; ++other) {
      if (cuts_are_rare_ && is_cut(history_, steps_, other)) reset_at_ = first;
    }
    return first == reset_at_;
  }

  void refuse_reused_memory() {
    for (const auto& [leaf, name, was_copied] : steps_.shared_leaves) {
      const Input &obs = obs_of(steps_).leaves[leaf], &next_obs = next_obs_of(steps_).leaves[leaf];
      for (size_t row = 0; row < steps_.count; ++row) {
        // A loop that copies its observations may have missed the one from reset().
        if (!(was_copied ? history_.has_last(row) : history_.is_open(row))) continue;
        if (history_.follows(row, leaf) || std::memcmp(obs.at(row), next_obs.at(row), obs.bytes))
          continue;
        throw std::invalid_argument(
            name + " and next_" + name +
            " are the same memory, or a copy of it, which was overwritten after the last step" +
            steps_.place(row) +
            ", so the observation before this step is lost. Copy each observation before the next "
            "step, reset()'s too, as in obs = copy.deepcopy(next_obs), or have the environment "
            "copy "
            "it (copy=True in Gymnasium's vector environments). If only a reset overwrote it, call "
            "end_episodes() after each reset");
      }
    }
  }

  [[noreturn]] void refuse_missing_final_obs(size_t row) const {
    throw std::invalid_argument(
        "with autoreset='same_step', info['final_obs']" +
        (steps_.has_env_axis ? "[" + std::to_string(row % steps_.width) + "]" : "") +
        " must hold the last observation of the episode that ended" + steps_.place(row) +
        ", but it is missing, and so is 'final_observation': pass the info that the step returned. "
        "Isaac Lab fills it only with cfg.compute_final_obs = True. If next_obs is already the "
        "last observation, or the environment cannot give one, use autoreset='disabled'");
  }

  [[noreturn]] void refuse_reset_observation(size_t row) const {
    throw std::invalid_argument(
        "with autoreset='same_step', the episode that starts" + steps_.place(row) +
        " has the next_obs that extend was given for the end of the one before, so that was not "
        "its final observation. Put the final observations from info into next_obs, or pass each "
        "step to add with its info. If they are right as they are, use autoreset='disabled'");
  }

  [[noreturn]] void refuse_reset_row(size_t row) const {
    throw std::invalid_argument(
        "the step after an episode's end" + steps_.place(row) +
        " starts from that episode's last observation, with no reward and no flag, as a row does "
        "that only resets its environment. Build the buffer with for_env(envs), or pass "
        "autoreset='next_step' to drop such rows, or autoreset='disabled' if they are real steps");
  }

  [[noreturn]] void refuse_unclear_row(size_t row) const {
    throw std::invalid_argument(
        "with autoreset='next_step', the step after an episode's end" + steps_.place(row) +
        " should only reset its environment, but its obs is not where that episode ended. " +
        (steps_.has(kHasNoInfo) ? "If these are all real steps, extend by one environment at a "
                                  "time, with an integer env_ids. "
                                : "") +
        "If you reset the environments yourself, or resumed on new ones, call end_episodes() "
        "first. If it is the reset row, pass the last next_obs unchanged as its obs. If the "
        "environments never reset themselves, use autoreset='disabled'");
  }

  const Options& options_;
  History& history_;
  const Steps& steps_;
  const bool cuts_are_rare_;
  size_t reset_at_ = SIZE_MAX;  // The first row of the last time step in which all were reset.
};

}  // namespace ecore::replay

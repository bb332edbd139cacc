// Follows the environments of a collector whose buffer is in another process, so that a false step
// is refused there, before it is accepted.
//
// Layout: for each environment that it has seen, its Stream and a copy of its last next_obs.
// It knows nothing of the rows before its first, so the buffer has the last word on that one.
#pragma once

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "replay/step_checks.hpp"

namespace ecore::replay {

class RemoteEnvironments {
 public:
  Options options;

  // Marks the rows as vetted if they pass, and it has seen all their environments before.
  void check(Steps& steps) {
    lanes_.clear();
    History history{lanes_, steps};
    bool knows_all = true;
    for (size_t lane = 0; lane < steps.width; ++lane) {
      Environment& env = envs_[steps.env(lane)];
      env.next_obs.resize(steps.obs_leaves());
      for (size_t c = 0; c < steps.obs_leaves() && steps.count > 0; ++c) {
        // With this much room, note_rows() cannot fail.
        const size_t last = steps.count - steps.width + lane;
        env.next_obs[c].reserve(next_obs_of(steps).leaves[c].view(last).size());
      }
      lanes_.push_back(&env);
      knows_all &= env.is_known;
    }
    steps.traits &= ~kVetted;
    StepChecks(options, history, steps, cuts_ <= joins_).run();
    if (knows_all) steps.traits |= kVetted;
    if (options.autoreset == Autoreset::next_step && steps.count > 0 && history.is_open(0)) {
      ++(is_cut(history, steps, 0) ? cuts_ : joins_);
    }
  }

  // Marks each lane of checked rows that are not yet noted: 1 if its first row only resets the
  // environment, 0 if that is a step, and -1 if the rows before it are unknown. They are unknown
  // after a cut too, as another collector may have added some.
  void mark_resets(const Steps& steps, int8_t* marks) const {
    std::fill_n(marks, steps.width, -1);
    if (steps.count == 0 || !steps.has(kMayHoldResets)) return;
    std::vector<const Environment*> lanes;
    const History history{lanes, steps};
    for (size_t lane = 0; lane < steps.width; ++lane) {
      lanes.push_back(&envs_.at(steps.env(lane)));
      const Environment& env = *lanes.back();
      bool follows_a_cut = is_cut(history, steps, lane);
      if (!env.last_was_live) {  // The row may go on from the recording, or from before it.
        const bool joins_recording = history.is_open(lane) && !follows_a_cut;
        follows_a_cut =
            !joins_recording && env.paused_at && *env.paused_at != obs_of(steps).hash(lane);
      }
      if (env.is_known && !follows_a_cut) marks[lane] = only_resets(env.stream, steps, lane);
    }
  }

  // For checked rows that have been taken. A row that is tried again must not follow itself.
  void note_rows(const Steps& steps) {
    const bool is_live = steps.has(kMayHoldResets);
    for (size_t lane = 0; lane < std::min(steps.width, steps.count); ++lane) {
      Environment& env = envs_[steps.env(lane)];
      if (env.last_was_live && !is_live) env.pause();
      const bool continues_paused_episode =
          !is_live && !steps.pinned && env.paused_at == obs_of(steps).hash(lane);
      for (size_t row = lane; row < steps.count; row += steps.width) {
        note_row(options.autoreset, env.stream, steps, row);
      }
      const size_t last = steps.count - steps.width + lane;
      env.has_last = true;
      env.last_was_live = is_live;
      env.is_known |= is_live;
      env.stream.open = leaves_episode_open(steps, last);
      for (size_t c = 0; c < env.next_obs.size(); ++c) {
        const std::string_view value = next_obs_of(steps).leaves[c].view(last);
        env.next_obs[c].assign(value.begin(), value.end());
      }
      if (continues_paused_episode) env.pause();
    }
  }

  void note_ending(const Steps& steps) {
    for (size_t lane = 0; lane < steps.width; ++lane) {
      if (auto found = envs_.find(steps.env(lane)); found != envs_.end()) {
        end_episode(found->second.stream);
        found->second.paused_at.reset();
      }
    }
  }

 private:
  struct Environment {
    // The buffer may have seen a game's earlier frames. Starting from the lowest one passes every
    // first row that could be a lost life.
    Stream stream{0};
    std::vector<std::vector<char>> next_obs;
    bool has_last = false;
    bool is_known = false;
    bool last_was_live = false;  // Whether the last row came straight from the environment.
    // If recorded rows came in the middle of a live episode, the hash of its last next_obs.
    std::optional<uint64_t> paused_at;

    void pause() {
      paused_at.reset();
      if (!stream.open) return;
      uint64_t hash = 0;
      for (const auto& leaf : next_obs) hash = hash_view(hash, {leaf.data(), leaf.size()});
      paused_at = hash;
    }
  };

  struct History {
    const std::vector<const Environment*>& lanes;
    const Steps& steps;

    const Stream& env(size_t row) const { return lanes[row]->stream; }
    bool has_last(size_t row) const { return lanes[row]->has_last; }
    bool is_open(size_t row) const { return env(row).open; }
    bool follows(size_t row, size_t leaf) const {
      const std::vector<char>& last = lanes[row]->next_obs[leaf];
      return std::string_view(last.data(), last.size()) == steps.columns()[leaf].view(row);
    }
  };

  std::unordered_map<size_t, Environment> envs_;
  std::vector<const Environment*> lanes_;  // It is kept only to spare each call an allocation.
  int64_t cuts_ = 0, joins_ = 0;           // Those of each call's first row.
};

}  // namespace ecore::replay

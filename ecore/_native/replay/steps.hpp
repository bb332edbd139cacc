// A batch of clean rows on their way into a buffer, and the checks that need no buffer.
//
// Layout: one table of inputs, each of which points into the caller's arrays:
//   [the named inputs | one for each column | a final_obs for each obs leaf | one for each channel]
// Rows are time-major: row i comes from environment env_ids[i % width].
#pragma once

#include <cfloat>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>

#include "replay/key_column.hpp"
#include "replay/samplers/any_sampler.hpp"

namespace ecore::replay {

enum InputName {
  kRewardInput,       // float32
  kTerminatedInput,   // bool
  kTruncatedInput,    // bool
  kEpisodeEndInput,   // bool: whether the environment really reset, where the two above mislead
  kFirstInput,        // bool: whether the row opens an episode, in place of comparing observations
  kHasFinalObsInput,  // bool: whether the row has a final_obs
  kFrameNumberInput,  // int64: the emulator's
  kTargetInput,       // int64: the handle whose place the row takes, if it is live
  kColumnsInput,
};

// What is known of a batch as a whole.
enum Trait : uint8_t {
  kMayHoldResets = 1,  // The rows come straight from an environment, so autoreset.hpp judges them.
  kHasNoInfo = 2,      // They came through `extend`, which takes no final observations.
  kVetted = 4,         // A collector that saw the rows before them has made the checks already.
};

// A leaf of obs whose memory the call before passed too, so the environment may write over it.
struct SharedLeaf {
  size_t leaf;
  std::string name;
  bool was_copied;  // Whether that call's obs was other memory, and only its next_obs was this.
};

struct Steps {
  // Makes the table, with no input given yet.
  void open(const Options& options) {
    first_final_obs = kColumnsInput + 2 * options.obs.size() + options.others.size();
    first_priority = first_final_obs + options.obs.size();
    inputs.resize(first_priority + options.samplers.size());
  }

  const Input& operator[](size_t index) const { return inputs[index]; }
  const Input* columns() const { return inputs.data() + kColumnsInput; }
  size_t obs_leaves() const { return first_priority - first_final_obs; }
  bool has(Trait trait) const { return (traits & trait) != 0; }
  const Input& priority(size_t channel) const { return inputs[first_priority + channel]; }

  size_t lane(size_t row) const { return row < width ? row : width == 1 ? 0 : row % width; }
  size_t env(size_t row) const { return env_ids.empty() ? lane(row) : env_ids[lane(row)]; }
  uint32_t end_flags(size_t row) const {
    return (inputs[kTerminatedInput].flag(row) ? +kTerminated : 0) |
           (inputs[kTruncatedInput].flag(row) ? +kTruncated : 0);
  }

  // The words that tell the user which row this is. A lone step needs none.
  std::string place(size_t row) const {
    const std::string time = count > width ? " in row " + std::to_string(row / width) : "";
    if (!has_env_axis && env_ids.empty()) return time;
    return time + (time.empty() ? " in" : " of") + " environment " + std::to_string(env(row));
  }

  std::vector<Input> inputs;
  size_t first_final_obs = 0, first_priority = 0;
  size_t count = 1;
  size_t width = 1;
  std::vector<int64_t> env_ids;  // Distinct and in range. If it is empty, they are 0, 1, 2...
  bool has_env_axis = false;
  bool pinned = false;
  uint8_t traits = 0;
  std::vector<SharedLeaf> shared_leaves;
  std::vector<std::string_view> snapshots;
  // What the inputs of any length point to, by input, if the rows were read from a record.
  std::vector<std::vector<std::string_view>> views;

  std::vector<double> bonuses;  // For each channel, if the rows are pinned. ValueChecks fills it.
  int64_t first_ticket = 0;     // That of row 0, if rows wait for their episode's end.
};

inline void share_leaf(Steps& steps, size_t leaf, const char* name, bool was_copied) {
  steps.shared_leaves.push_back({leaf, name, was_copied});
}

[[noreturn]] inline void refuse(const char* name, const char* expected, double value,
                                const std::string& place = "") {
  char text[160];
  std::snprintf(text, sizeof text, "%s must be %s, got %g", name, expected, value);
  throw std::invalid_argument(text + place);
}

// `input` has a value for each of the rows.
template <class T>
void require_within(const Input& input, const Steps& rows, double low, const char* name,
                    size_t elements = 1) {
  if (std::is_same_v<T, float> && input.stride == elements * sizeof(T)) {
    // Nearly every batch is fine, which a loop without a branch finds out much sooner.
    const float least = std::max<double>(low, -FLT_MAX);
    int faults = 0;
    for (size_t i = 0; i < rows.count * elements; ++i) {
      const float value = input.get<float>(0, i);
      faults |= !((value >= least) & (value <= FLT_MAX));
    }
    if (faults == 0) return;
  }
  for (size_t i = 0; i < rows.count; ++i) {
    for (size_t element = 0; element < elements; ++element) {
      const double value = input.get<T>(i, element);
      if (value >= low && value <= DBL_MAX) continue;
      refuse(name, low == 0 ? "finite and at least 0" : "finite", value,
             input.stride == 0 && rows.count > 1 ? "" : rows.place(i));
    }
  }
}

// Refuses the numbers that no buffer with these options could take.
class ValueChecks {
 public:
  explicit ValueChecks(const Options& options)
      : reward_column_(options.reward_column),
        duration_column_(options.duration_column),
        return_column_(options.return_column) {
    for (const Settings& settings : options.samplers) rules_.push_back(priority_rule(settings));
    if (const Settings* demonstrations = options.policy("demonstrations")) {
      bonus_ = demonstrations->number("bonus");
      bonus_is_relative_ = demonstrations->number("relative") != 0;
    }
    if (const Settings* index = options.policy("index")) keys_.emplace(*index);
  }

  const PriorityRule& rule(size_t channel) const { return rules_[channel]; }
  // Null if the buffer has no index.
  const KeyColumn* key_column() const { return keys_ ? &*keys_ : nullptr; }

  void check(Steps& steps) const {
    require_within<float>(steps[kRewardInput], steps, -DBL_MAX, "reward");
    if (reward_column_ != kNoColumn) {
      const Input& vectors = steps.columns()[reward_column_];
      require_within<float>(vectors, steps, -DBL_MAX, "reward", vectors.bytes / sizeof(float));
    }
    if (duration_column_ != kNoColumn && steps.columns()[duration_column_]) {
      require_within<float>(steps.columns()[duration_column_], steps, 0, "duration");
    }
    if (return_column_ != kNoColumn && steps.columns()[return_column_]) {
      require_within<float>(steps.columns()[return_column_], steps, -DBL_MAX, "bootstrap");
    }
    if (keys_) check_keys(steps);
    if (steps.pinned) steps.bonuses.resize(rules_.size());
    for (size_t c = 0; c < rules_.size(); ++c) {
      if (!steps.priority(c)) continue;
      const double bonus = check_priorities(c, steps.priority(c), steps, "priority");
      if (steps.pinned) steps.bonuses[c] = bonus;
    }
  }

  void check_keys(const Steps& steps) const {
    if (!keys_) return;
    const Input& values = steps.columns()[keys_->column()];
    for (size_t i = 0; values && i < steps.count; ++i) {
      std::string fault = keys_->fault(values.at(i));
      if (fault.empty() && keys_->would_round(values.at(i))) {
        fault =
            "must fit float32 without changing (index a float field if rounding is meant), got an "
            "integer that does not";
      }
      if (fault.empty()) continue;
      throw std::invalid_argument(keys_->name() + ", the index's key, " + fault + steps.place(i));
    }
  }

  // Returns the bonus that the pinned steps among them get.
  double check_priorities(size_t channel, const Input& given, const Steps& rows,
                          const char* name) const {
    const size_t count = rows.count;
    // Valid priorities order as their bits do, and the bits of any other number but -0 are greater.
    // So one integer maximum both finds the greatest and shows whether any is invalid.
    uint64_t greatest_bits = 0;
    for (size_t i = 0; i < count; ++i) {
      greatest_bits = std::max(greatest_bits, given.get<uint64_t>(i));
    }
    double greatest;
    std::memcpy(&greatest, &greatest_bits, sizeof greatest);
    if (std::signbit(greatest) || !std::isfinite(greatest)) {
      require_within<double>(given, rows, 0, name);
      for (size_t i = 0; i < count; ++i) greatest = std::max(greatest, given.get<double>(i));
    }
    const double bonus = bonus_is_relative_ ? bonus_ * greatest : bonus_;
    if (count > 0 && greatest + rules_[channel].epsilon + bonus > rules_[channel].limit) {
      size_t row = 0;
      while (row + 1 < count && given.get<double>(row) != greatest) ++row;
      refuse(name, "small enough for sums of priority**alpha to stay finite", greatest,
             rows.place(row));
    }
    return bonus;
  }

 private:
  int reward_column_, duration_column_, return_column_;
  std::vector<PriorityRule> rules_;
  std::optional<KeyColumn> keys_;
  double bonus_ = 0;
  bool bonus_is_relative_ = false;
};

}  // namespace ecore::replay

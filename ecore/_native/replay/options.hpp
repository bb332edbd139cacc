// What a buffer is built from. Python has checked all of it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "replay/columns.hpp"

namespace ecore::replay {

// The settings of one sampler or policy, as its Python option gives them.
struct Settings {
  std::map<std::string, double> numbers;
  std::map<std::string, std::string> words;  // "kind" names the sampler or policy.

  void set_number(const char* name, double number) { numbers[name] = number; }
  void set_word(const char* name, const char* word) { words[name] = word; }
  double number(const char* name) const { return numbers.at(name); }
  bool is(const char* name, const char* word) const { return words.at(name) == word; }
};

inline constexpr int kNoColumn = -1;

enum class Autoreset { unstated, next_step, same_step, disabled };

struct Options {
  size_t capacity = 1;
  size_t num_envs = 1;
  std::vector<Leaf> obs;
  std::vector<Leaf> others;
  double gamma = 1;
  Autoreset autoreset = Autoreset::unstated;
  bool links_matter = false;       // Whether every batch depends on which step follows which.
  std::vector<Settings> samplers;  // One for each channel.
  std::vector<Settings> policies;
  std::string directory;  // Where the scratch files go. If it is empty, all is in memory.

  int reward_column = kNoColumn;    // float32 vectors. The Step's own reward is then 0.
  int duration_column = kNoColumn;  // float32
  int return_column = kNoColumn;    // float32. While a row waits, it holds the bootstrap value.
  int score_column = kNoColumn;     // float64

  // Null if the buffer does not have this policy.
  const Settings* policy(const char* kind) const {
    for (const Settings& settings : policies) {
      if (settings.is("kind", kind)) return &settings;
    }
    return nullptr;
  }

  // How many numbers a vector reward has, or 0 if rewards are scalars.
  size_t reward_size() const {
    if (reward_column == kNoColumn) return 0;
    return others[reward_column - 2 * obs.size()].bytes / sizeof(float);
  }

  size_t streams() const { return policy("demonstrations") ? 2 * num_envs : num_envs; }
  bool scored() const { return score_column != kNoColumn; }
  bool whole_episodes() const { return scored() || return_column != kNoColumn; }
};

}  // namespace ecore::replay

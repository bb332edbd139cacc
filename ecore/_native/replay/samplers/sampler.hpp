// What a buffer asks of the sampler behind each of its channels.
//
// A sampler derives from Sampler, defines again the members that it needs, and adds these three:
//
//   static constexpr const char* kKind;       the "kind" in its Python option's settings
//   Derived(const Settings&, StoredSteps);
//   void draw(Random&, const DrawOptions&, int64_t* slots, float* weights);
//
// A refused draw throws std::invalid_argument and leaves the random stream as it was. `weights`
// comes filled with ones, or is null if they are not wanted. any_sampler.hpp lists the samplers.
#pragma once

#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>

#include "replay/options.hpp"
#include "replay/policies/episodes.hpp"
#include "replay/policies/pinned.hpp"
#include "replay/samplers/draws.hpp"

namespace ecore::replay {

// The parts of a buffer that a sampler may read. They outlive it.
struct StoredSteps {
  const Options& options;
  const Columns& columns;
  const StepTable& table;
  const PinnedSteps* pinned;  // Null without demonstrations.
  const Episodes* episodes;   // Null without hindsight or episode scores.

  size_t size(bool pinned_only) const {
    return !pinned_only ? table.size() : pinned ? pinned->size() : 0;
  }
};

struct DrawOptions {
  size_t count = 0;
  double beta = 0;
  bool pinned_only = false;
};

// A priority that a user gives is raised by `epsilon`, and may then be at most `limit`.
struct PriorityRule {
  double epsilon = 0;
  double limit = HUGE_VAL;
};

struct PriorityStats {
  size_t count;
  double total_mass, least, max_seen;
};

class Sampler : public Policy {
 public:
  explicit Sampler(StoredSteps steps) : steps_(steps) {}

  static PriorityRule rule(const Settings&) { return {}; }
  // Throws if this sampler can never draw in this way.
  void check(const DrawOptions&) const {}

  // The slot holds a new step. Its priority, if it came with one, already obeys the rule.
  void on_insert(Slot, std::optional<double>) {}
  // Gives up to kDrawBlock stored steps new priorities. The last duplicate wins.
  void update(const int64_t* /*slots*/, const double* /*priorities*/, size_t /*count*/) {}
  double priority(Slot) const { return 1; }

  PriorityStats stats(bool pinned_only) const {
    const size_t count = steps_.size(pinned_only);
    return {count, static_cast<double>(count), count > 0 ? 1 : HUGE_VAL, 1};
  }

  // The float64 arrays, by slot, that its Python option names as its saved state.
  const double* saved_array(size_t /*index*/) const { return nullptr; }
  // Takes a stretch of slots from each of those arrays, which came from a file. The steps are
  // loaded by now. It is called for every slot, even if there are no arrays.
  void load(size_t /*first*/, size_t /*count*/, const double* const* /*arrays*/) {}

  double max_seen = 1;  // The greatest priority so far.
  int64_t batches = 0;  // How many were drawn, which is the clock of a beta schedule.

 protected:
  StoredSteps steps_;
};

inline Draw draw_setting(const Settings& settings) {
  return settings.is("draw", "distinct")     ? Draw::distinct
         : settings.is("draw", "stratified") ? Draw::stratified
                                             : Draw::independent;
}

inline void require_distinct(size_t count, size_t available) {
  if (count <= available) return;
  throw std::invalid_argument("batch_size must be at most " + std::to_string(available) +
                              ", the number of distinct steps that can be drawn, got " +
                              std::to_string(count));
}

}  // namespace ecore::replay

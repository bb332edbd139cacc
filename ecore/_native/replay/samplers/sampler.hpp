// What a buffer asks of the sampler behind each of its channels.
//
// A sampler derives from Sampler, defines again the members that it needs, and adds these four:
//
//   static constexpr const char* kKind;       the "kind" in its Python option's settings
//   Derived(const Settings&, StoredSteps);
//   void draw(Random&, const DrawOptions&, int64_t* slots);
//   bool propose(Random&, SlotRange, bool pinned_only, int64_t* slots, size_t count) const;
//
// A refused draw throws std::invalid_argument. propose() serves restricted_draw.hpp: it makes up to
// kDrawBlock independent draws, from the range or from any wider set of steps, or returns false if
// it cannot. any_sampler.hpp lists the samplers.
#pragma once

#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>

#include "replay/options.hpp"
#include "replay/policies/episodes.hpp"
#include "replay/policies/full_starts.hpp"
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
  int64_t pinned_rows = -1;  // If not negative, so many rows are pinned and the rest are not.
  size_t newest = 0;         // If above 0, only the newest so many steps are drawn.
  SequenceShape full;        // If it has a length, only the steps that start such a full sequence.
};

// Consecutive slots, which may run round the table's end.
struct SlotRange {
  size_t begin, size;

  Slot at(size_t i, size_t table_size) const {
    return begin + i < table_size ? begin + i : begin + i - table_size;
  }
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
  bool is_distinct() const { return false; }
  // A step's chance is in proportion to this.
  double mass(Slot) const { return 1; }
  // How many slots can be listed in the time of one proposal.
  static constexpr size_t kProposalCost = 8;
  // Writes the importance weights of a draw.
  void weigh(const DrawOptions& wanted, const int64_t* /*slots*/, float* weights) const {
    std::fill_n(weights, wanted.count, 1.0f);
  }

  // The slot holds a new step. Its priority, if it came with one, already obeys the rule.
  void on_insert(Slot, std::optional<double>) {}
  // A sampler that needs no on_remove() may say so here, and then also hears of up to kDrawBlock
  // new steps at once, in consecutive slots. Their priorities are null if they came without.
  static constexpr bool kTakesRuns = false;
  void on_insert_run(Slot /*first*/, size_t /*count*/, const double* /*priorities*/) {}
  // Gives up to kDrawBlock stored steps new priorities. The last duplicate wins.
  void update(const int64_t* /*slots*/, const double* /*priorities*/, size_t /*count*/) {}
  double priority(Slot) const { return 1; }

  PriorityStats stats(bool pinned_only) const {
    const size_t count = steps_.size(pinned_only);
    return {count, static_cast<double>(count), count > 0 ? 1 : HUGE_VAL, 1};
  }

  // The float64 arrays, by slot, that its Python option names as its saved state.
  const double* saved_array(size_t /*index*/) const { return nullptr; }
  ChangedRows changed;  // The slots at which those arrays have changed.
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

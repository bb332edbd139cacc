// A replay buffer's whole state, and the one place where steps enter and leave it.
//
// Layout: a table of packed rows, the streams that feed it, one sampler for each channel, and an
// optional member for each policy. An absent policy costs one predictable branch. Environment e
// feeds stream e, and its pinned steps stream num_envs + e, so the two never join.
// Invariant: every sampler, and every policy that is present, knows of exactly the table's steps.
// The operations are in writing.hpp, sampling.hpp, reading.hpp, queries.hpp and state_io.hpp. Only
// they use the data members: the bindings call functions.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/cold_pages.hpp"
#include "replay/cut_memory.hpp"
#include "replay/policies/eviction.hpp"
#include "replay/policies/hindsight.hpp"
#include "replay/policies/snapshots.hpp"
#include "replay/policies/waiting_room.hpp"
#include "replay/steps.hpp"
#include "replay/successors.hpp"

namespace ecore::replay {

struct Counters {
  int64_t inserts = 0;  // Unpinned steps accepted.
  int64_t samples = 0;  // Steps and sequences drawn.
  int64_t cuts = 0;     // Steps whose obs was not the next_obs of the step before.
  int64_t joins = 0;    // Steps whose obs was.
};

class Buffer {
  // Tells the policies that are present, always in this order.
  template <class Self, class Tell>
  static void for_each_policy(Self& self, Tell tell) {
    const auto all = [&](auto&... policies) { ((policies ? tell(*policies) : void()), ...); };
    all(self.pinned, self.episodes, self.eviction, self.snapshots, self.waiting, self.full_starts,
        self.index);
  }

 public:
  Buffer(const Options& chosen, const uint64_t* seed)
      : options(chosen),
        checks(options),
        folder(options.directory.empty() ? nullptr
                                         : std::make_unique<ScratchFolder>(options.directory)),
        columns(options.obs, options.others, options.streams(),
                options.whole_episodes() ? UINT32_MAX : options.capacity + 1, folder.get()),
        table(options.capacity, columns.stride(), columns.header(), folder.get()),
        successors(columns, table, folder.get()),
        streams(options.streams()),
        spare_rows_(2 * columns.packed_bytes()) {
    std::copy_n(seed, 4, random.state);
    spare_rows_.grow(2 * columns.packed_bytes());
    if (options.policy("demonstrations")) pinned.emplace(table);
    if (options.policy("hindsight") || options.scored()) episodes.emplace(table);
    if (auto* settings = options.policy("hindsight")) hindsight.emplace(*settings, *episodes);
    if (auto* settings = options.policy("eviction")) eviction.emplace(*settings, table);
    if (options.policy("snapshots")) snapshots.emplace(options.capacity, folder.get());
    if (auto* settings = options.policy("waiting"))
      waiting.emplace(*settings, columns, options, folder.get());
    if (options.links_matter) cut_memory = std::make_unique<CutMemory>();
    if (waiting) cuts_before_call = std::make_unique<CutsBeforeCall>();
    const StoredSteps stored{options, columns, table, pinned ? &*pinned : nullptr,
                             episodes ? &*episodes : nullptr};
    for (const Settings& settings : options.samplers) {
      samplers.push_back(new_sampler(settings, stored));
      samplers_take_runs &= std::visit([](auto& one) { return one.kTakesRuns; }, samplers.back());
    }
    in_ring_order = !pinned && !eviction;
  }

  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  size_t size() const { return table.size(); }
  size_t num_pinned() const { return pinned ? pinned->size() : 0; }
  size_t num_waiting() const { return waiting ? waiting->size() : 0; }
  bool has_policies() const {
    bool found = false;
    for_each_policy(*this, [&](const auto&) { found = true; });
    return found;
  }
  const Counters& counts() const { return counters; }
  // A long read watches this, to notice that its slots are gone.
  uint64_t clears() const { return clears_; }
  // Whether a window's reward has become infinite in float32 since this was last asked.
  bool take_overflow() { return overflowed && overflowed.exchange(false); }
  uint8_t* scratch_row() { return spare_rows_.data(); }
  const uint8_t* zero_row() const { return spare_rows_.data() + columns.packed_bytes(); }
  size_t stream_of(size_t env, bool is_pinned) const {
    return is_pinned ? options.num_envs + env : env;
  }

  // The part that all samplers share.
  Sampler& sampler(size_t channel) {
    return std::visit([](Sampler& base) -> Sampler& { return base; }, samplers[channel]);
  }

  size_t nbytes() const {
    size_t bytes = table.nbytes() + successors.nbytes() + columns.store_bytes() +
                   streams.size() * sizeof(Stream);
    const auto count = [&](const auto& part) { bytes += part.nbytes(); };
    for (const AnySampler& sampler : samplers) std::visit(count, sampler);
    for_each_policy(*this, count);
    return bytes;
  }

  double duration(const uint8_t* row) const {
    return columns[options.duration_column].get<float>(row);
  }

  // What a step multiplies the discount by.
  double discount(const uint8_t* row, double gamma) const {
    return options.duration_column == kNoColumn ? gamma : std::pow(gamma, duration(row));
  }

  void require_room(size_t steps, bool are_pinned) const {
    const size_t room = options.capacity - num_pinned();
    if (steps == 0 || (are_pinned ? steps <= room : room > 0)) return;
    throw std::invalid_argument("there is no room for " + std::to_string(steps) +
                                " more steps: pinned steps hold " + std::to_string(num_pinned()) +
                                " of the " + std::to_string(options.capacity) + " places");
  }

  // The same for steps that are about to be accepted. Those that wait have been promised their
  // places: one for each pinned step, and one that all the others can share.
  void require_room_to_accept(size_t steps, bool are_pinned) const {
    require_room(steps, are_pinned);
    if (steps == 0 || num_waiting() == 0) return;
    const size_t held = num_pinned() + waiting->num_pinned();
    const bool others_wait = are_pinned && waiting->size() > waiting->num_pinned();
    if (held + (are_pinned ? steps : 1) + others_wait <= options.capacity) return;
    throw std::invalid_argument(
        "there is no room for " + std::to_string(steps) +
        " more steps: pinned steps, with those that wait for their episode's end, need " +
        std::to_string(held) + " of the " + std::to_string(options.capacity) + " places" +
        (others_wait ? ", and the unpinned steps that wait need one" : "") +
        ". Use a larger capacity, or drop the waiting steps with end_episodes(discard=True)");
  }

  // After this, choosing slots for that many steps, of that many episodes, and inserting or
  // renewing them cannot fail. Only the first episode may be a stored one that goes on.
  void reserve(size_t inserts, size_t pinned_inserts, size_t runs = 1) {
    // An episode's last step keeps a copy of its next_obs, as does the step before an evicted one.
    if (inserts > 0) successors.reserve(runs + (eviction ? inserts : 1));
    const Room room{inserts, std::min(size() + inserts, options.capacity),
                    std::min(num_pinned() + pinned_inserts, options.capacity)};
    if (room.steps <= reserved_steps_ && pinned_inserts == 0 && !episodes && !index) return;
    table.reserve(room.steps);
    const auto tell = [&](auto& part) { part.reserve(room); };
    for_each_policy(*this, tell);
    for (AnySampler& sampler : samplers) std::visit(tell, sampler);
    reserved_steps_ = room.steps;
  }

  // A free slot, or else that of the step to evict. Needs require_room() and reserve().
  Slot choose_slot() {
    if (!table.full()) return table.size();
    if (eviction) return eviction->victim(random, table.size() - num_pinned());
    const Slot slot = pinned ? pinned->next_unpinned(cursor) : cursor;
    cursor = slot + 1 == table.size() ? 0 : slot + 1;
    return slot;
  }

  // Puts a step into a slot, as its stream's newest. `header` has its stream, reward and flags, and
  // fill(row, successor) writes the rest. `repeats` says whether its plain obs is the next_obs of
  // the stream's newest step so far. Its priorities are those of row `i` of `steps`, if not null.
  template <class Fill>
  void insert(Slot slot, const Step& header, bool repeats, Fill fill, const Steps* steps,
              size_t i) {
    uint32_t generation = table.first_generation;
    if (slot == table.size()) {
      if (snapshots) snapshots->resize(slot + 1);
      table.resize(slot + 1);
    } else {
      generation = table[slot].generation + 1;
      detach(slot);
      successors.release(table.row(slot));
      columns.release(table.row(slot));
    }
    table[slot] = {table.next_serial++, generation,  header.stream, kNoSlot, kNoSlot,
                   header.reward,       header.flags};
    const Slot before = std::exchange(streams[header.stream].last, slot);
    if (before != kNoSlot) table.link(before, slot);
    fill(table.row(slot), successors.copy_for_new(slot, repeats));
    announce(slot, steps, i);
  }

  // The same for a row that was packed earlier.
  void insert_packed(Slot slot, const uint8_t* packed) {
    const Step& header = columns.step(packed);
    const Slot last = streams[header.stream].last;
    const bool repeats = last != kNoSlot && std::memcmp(successors.of(table.row(last)), packed,
                                                        columns.plain_obs_bytes()) == 0;
    const auto fill = [&](uint8_t* row, uint8_t* successor) {
      columns.move_packed(packed, row, successor);
    };
    insert(slot, header, repeats, fill, nullptr, 0);
  }

  // Makes a stored step a new one that belongs to no stream, with the outcome of row `i`.
  void renew(Slot slot, const Steps& steps, size_t i) {
    columns.overwrite(steps.columns(), i, table.row(slot), successors.own(slot));
    detach(slot);
    Step& step = table[slot];
    step.generation += 1;
    step.serial = table.next_serial++;
    step.reward = steps[kRewardInput].get<float>(i);
    step.flags = kFirst | steps.end_flags(i);
    announce(slot, &steps, i);
  }

  bool evicts_by(size_t channel) const { return eviction && channel == eviction->channel(); }

  // Episodes in progress are forgotten, but an environment that is about to reset still will.
  void clear() {
    table.clear();
    successors.clear();
    columns.clear();
    for (Stream& stream : streams) stream.last = kNoSlot, stream.open = false;
    if (cut_memory) *cut_memory = {};
    if (waiting) cuts_before_call->begin(*cut_memory);
    for (size_t channel = 0; channel < samplers.size(); ++channel) {
      std::visit([](auto& sampler) { sampler.clear(); }, samplers[channel]);
      sampler(channel).max_seen = 1;
      sampler(channel).batches = 0;
    }
    for_each_policy(*this, [](auto& policy) { policy.clear(); });
    counters = {};
    cursor = 0;
    reserved_steps_ = 0;
    ++clears_;
  }

  // For a forked child. A read that the fork interrupted finds its slots gone.
  void leave_files_to_parent() {
    folder->leave_to_parent();
    ++clears_;
  }

  void expect_scan(bool scanning) {
    if (folder) folder->expect_scan(scanning);
  }

  const Options options;
  const ValueChecks checks;
  const std::unique_ptr<ScratchFolder> folder;  // Null if all is in memory.
  Columns columns;
  StepTable table;
  Successors successors;
  std::vector<Stream> streams;
  std::optional<PinnedSteps> pinned;
  std::optional<Episodes> episodes;
  std::optional<Hindsight> hindsight;
  std::optional<PrioritizedEviction> eviction;
  std::optional<Snapshots> snapshots;
  std::optional<WaitingRoom> waiting;
  std::optional<RecentFullStarts> full_starts;  // From the first draw of full sequences on.
  std::unique_ptr<IndexPolicy> index;
  std::unique_ptr<CutMemory> cut_memory;  // From when the links between steps first matter.
  std::unique_ptr<CutsBeforeCall> cuts_before_call;  // With a waiting room.
  std::vector<AnySampler> samplers;
  bool samplers_take_runs = true;
  bool in_ring_order = false;  // Whether handles.hpp may work out each slot's age and generation.
  Random random;
  Counters counters;
  CacheWatch values_watch, headers_watch;
  Slot cursor = 0;                               // Where a full ring looks for its oldest step.
  int64_t largest_handle = kNoHandle;            // The greatest that was ever issued.
  mutable std::atomic<bool> overflowed = false;  // The threads of one read may all set it.

 private:
  // This goes row by row, because a new step's priority may decide what the next row evicts.
  // Samplers read the policies, so they hear of a new step last, and of a removal first.
  void announce(Slot slot, const Steps* steps, size_t i) {
    largest_handle = std::max(largest_handle, table.handle(slot));
    for_each_policy(*this, [&](auto& policy) { policy.on_insert(slot); });
    for (size_t c = 0; c < samplers.size(); ++c) {
      std::optional<double> priority;
      if (steps && steps->priority(c)) {
        priority = steps->priority(c).get<double>(i) + checks.rule(c).epsilon;
        if (steps->pinned) *priority += steps->bonuses[c];
      }
      const auto tell = [&](auto& sampler) {
        sampler.on_insert(slot, priority);
        if (evicts_by(c)) eviction->set(slot, sampler.priority(slot));
      };
      std::visit(tell, samplers[c]);
    }
  }

  void detach(Slot slot) {
    successors.before_unlinking(slot);
    const auto tell = [&](auto& part) { part.on_remove(slot); };
    for (AnySampler& sampler : samplers) std::visit(tell, sampler);
    for_each_policy(*this, tell);
    Stream& stream = streams[table[slot].stream];
    if (stream.last == slot) stream.last = kNoSlot;
    table.unlink(slot);
  }

  PagedArray<uint8_t> spare_rows_;
  size_t reserved_steps_ = 0;
  uint64_t clears_ = 0;
};

}  // namespace ecore::replay

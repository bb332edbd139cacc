// A replay buffer's whole state, and the one place where steps enter and leave it.
//
// Layout: a table of packed rows, the streams that feed it, one channel for each learner, and an
// optional member for each policy. An absent policy costs one predictable branch. Environment e
// feeds stream e, and its pinned steps stream num_envs + e, so the two never join.
// Invariant: every policy that is present knows of exactly the steps in the table.
// The operations are in writing.hpp, admission.hpp, sampling.hpp, reading.hpp and loading.hpp.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "random.hpp"
#include "replay/channel.hpp"
#include "replay/columns.hpp"
#include "replay/episodes.hpp"
#include "replay/eviction.hpp"
#include "replay/pinned.hpp"
#include "replay/step_table.hpp"
#include "replay/waiting_room.hpp"

namespace ecore::replay {

inline constexpr int kNoColumn = -1;

struct Options {
  size_t capacity = 1;
  size_t num_envs = 1;
  std::vector<Leaf> obs;
  std::vector<Leaf> others;
  std::vector<ChannelOptions> channels;
  double gamma = 1;
  bool next_step_autoreset = false;
  bool snapshots = false;
  int duration_column = kNoColumn;  // float32

  bool demonstrations = false;
  double bonus = 0;
  bool bonus_is_relative = false;

  size_t eviction_candidates = 0;  // 0 evicts the oldest.
  size_t eviction_channel = 0;
  double eviction_alpha = 0;

  bool hindsight = false;
  Goal goal_strategy = Goal::future;
  double relabel_probability = 0;

  int return_column = kNoColumn;  // float32. While a row waits, it holds the bootstrap value.
  int score_column = kNoColumn;   // float64
  double score_floor = 0;
  double score_exponent = 1;

  size_t streams() const { return demonstrations ? 2 * num_envs : num_envs; }
  bool scored() const { return score_column != kNoColumn; }
  bool whole_episodes() const { return scored() || return_column != kNoColumn; }
};

struct Counters {
  int64_t inserts = 0;  // Unpinned steps accepted.
  int64_t samples = 0;  // Steps and sequences drawn.
  int64_t cuts = 0;     // Steps whose obs was not the next_obs of the step before.
  int64_t joins = 0;    // Steps whose obs was.
};

class Buffer {
 public:
  explicit Buffer(const Options& chosen)
      : options(chosen),
        columns(options.obs, options.others, options.streams(),
                options.capacity + 1 + (options.whole_episodes() ? kWaitingAllowance : 0)),
        table(options.capacity, columns.stride(), columns.header()),
        streams(options.streams()),
        spare_rows_(2 * columns.stride()) {
    spare_rows_.grow(2 * columns.stride());
    if (options.demonstrations) pinned.emplace(options.capacity);
    for (const ChannelOptions& channel : options.channels) {
      channels.emplace_back(channel, options.capacity, pinned ? &*pinned : nullptr);
    }
    if (options.eviction_candidates > 0) {
      eviction.emplace(table, options.eviction_alpha, options.eviction_candidates);
    }
    if (options.hindsight || options.scored()) episodes.emplace(options.capacity, options.scored());
    if (options.whole_episodes()) waiting.emplace(columns, options.streams());
  }

  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  size_t num_pinned() const { return pinned ? pinned->size() : 0; }
  size_t num_waiting() const { return waiting ? waiting->size() : 0; }
  uint8_t* scratch_row() { return spare_rows_.data(); }
  const uint8_t* zero_row() const { return spare_rows_.data() + columns.stride(); }

  size_t nbytes() const {
    size_t bytes = table.nbytes() + columns.frame_bytes() + streams.size() * sizeof(Stream);
    for (const Channel& channel : channels) bytes += channel.nbytes();
    if (pinned) bytes += pinned->nbytes();
    if (eviction) bytes += eviction->nbytes();
    if (episodes) bytes += episodes->nbytes();
    if (waiting) bytes += waiting->nbytes();
    return bytes + snapshot_bytes_ + snapshots.size() * sizeof(std::string);
  }

  double duration(const uint8_t* row) const {
    return columns[options.duration_column].get<float>(row);
  }

  // What a step multiplies the discount by.
  double discount(const uint8_t* row, double gamma) const {
    return options.duration_column == kNoColumn ? gamma : std::pow(gamma, duration(row));
  }

  double episode_mass(Slot slot) const {
    if (!options.scored()) return 0;
    const double score = columns[options.score_column].get<double>(table.row(slot));
    // The least mass is as good as none beside any other, and draws uniformly among its like.
    const double base = score + options.score_floor;
    return base > 0 ? power(base, options.score_exponent) : kLeastPower;
  }

  void require_room(size_t steps, bool are_pinned) const {
    const size_t room = options.capacity - num_pinned();
    if (steps == 0 || (are_pinned ? steps <= room : room > 0)) return;
    throw std::invalid_argument("there is no room for " + std::to_string(steps) +
                                " more steps: pinned steps hold " + std::to_string(num_pinned()) +
                                " of the " + std::to_string(options.capacity) + " places");
  }

  // A free slot, or else that of the step to evict. Needs require_room().
  Slot choose_slot() {
    if (!table.full()) return table.size();
    if (eviction) return eviction->victim(random, table.size() - num_pinned());
    const Slot slot = pinned ? pinned->next_unpinned(cursor) : cursor;
    cursor = slot + 1 == table.size() ? 0 : slot + 1;
    return slot;
  }

  // Moves a packed row into a slot, as its stream's newest step. Give it priorities next.
  void insert(const uint8_t* row, Slot slot) {
    uint32_t generation = table.first_generation;
    if (slot == table.size()) {
      if (options.snapshots) snapshots.resize(slot + 1);
      table.resize(slot + 1);
    } else {
      generation = table[slot].generation + 1;
      detach(slot);
      columns.release(table.row(slot));
    }
    std::memcpy(table.row(slot), row, columns.used());
    Step& step = table[slot];
    step.generation = generation;
    step.serial = table.next_serial++;
    step.previous = step.next = kNoSlot;
    const Slot before = std::exchange(streams[step.stream].last, slot);
    if (before != kNoSlot) table.link(before, slot);
    if (step.is(kPinned)) pinned->add(slot);
    if (episodes) episodes->add(slot, step.is(kFirst) ? kNoSlot : before, episode_mass(slot));
  }

  // Makes a stored step a new one that belongs to no stream. Give it priorities next.
  void renew(Slot slot) {
    detach(slot);
    Step& step = table[slot];
    step.generation += 1;
    step.serial = table.next_serial++;
    step.flags |= kFirst;
    if (episodes) episodes->add(slot, kNoSlot, episode_mass(slot));
  }

  void set_priority(size_t channel, Slot slot, double priority) {
    channels[channel].set(slot, priority);
    if (evicts_by(channel)) eviction->set(slot, priority);
  }

  bool evicts_by(size_t channel) const { return eviction && channel == options.eviction_channel; }

  // What a pinned step's priority is raised by, given the greatest priority in the same call.
  double bonus(double greatest) const {
    return options.bonus_is_relative ? options.bonus * greatest : options.bonus;
  }

  void set_snapshot(Slot slot, std::string bytes) {
    snapshot_bytes_ += bytes.size() - snapshots[slot].size();
    snapshots[slot].swap(bytes);
  }

  // Episodes in progress are forgotten, but an environment that is about to reset still will.
  void clear() {
    table.clear();
    columns.clear();
    for (Stream& stream : streams) stream = {stream.clock, kNoSlot, false, stream.next_row};
    for (Channel& channel : channels) channel.clear();
    if (pinned) pinned->clear();
    if (eviction) eviction->clear();
    if (episodes) episodes->clear();
    if (waiting) waiting->clear();
    snapshots = std::vector<std::string>();
    snapshot_bytes_ = 0;
    counters = {};
    cursor = 0;
    ++clears;
  }

  const Options options;
  Columns columns;
  StepTable table;
  std::vector<Stream> streams;
  std::vector<Channel> channels;
  std::optional<PinnedSteps> pinned;
  std::optional<PrioritizedEviction> eviction;
  std::optional<Episodes> episodes;
  std::optional<WaitingRoom> waiting;
  std::vector<std::string> snapshots;
  Random random;
  Counters counters;
  Slot cursor = 0;      // Where a full ring looks for its oldest step.
  uint64_t clears = 0;  // Lets a long read notice that its slots are gone.

 private:
  // Frame stores reserve addresses for this many waiting steps.
  static constexpr size_t kWaitingAllowance = 1 << 22;

  void detach(Slot slot) {
    Stream& stream = streams[table[slot].stream];
    if (stream.last == slot) stream.last = kNoSlot;
    table.unlink(slot);
    if (eviction) eviction->forget(slot);
    if (episodes) episodes->remove(slot);
  }

  PagedArray<uint8_t> spare_rows_;
  size_t snapshot_bytes_ = 0;
};

}  // namespace ecore::replay

// Adding steps, and changing stored ones.
//
// Each operation checks its whole batch before the first change, and throws
// std::invalid_argument if it is refused. The state is whole after every row.
// Complexity: O(row bytes + log n) a step, plus what the eviction policy takes.
#pragma once

#include <cfloat>
#include <cstdio>
#include <string>
#include <string_view>

#include "replay/buffer.hpp"

namespace ecore::replay {

// A batch of rows, time-major: row i comes from environment env_ids[i % width].
struct Steps {
  size_t count = 0;
  size_t width = 1;
  const int64_t* env_ids = nullptr;  // Distinct and in range. Null means 0, 1, 2...
  bool pinned = false;
  bool may_hold_resets = false;  // Whether autoreset applies to these rows.

  Input* columns = nullptr;     // One for each column.
  Input* priorities = nullptr;  // float64, one for each channel; or null.
  Input reward;                 // float32
  Input terminated, truncated;  // Flags, like the next two.
  Input episode_end;            // Which environments really reset, if not those that ended.
  Input first;                  // Which rows open an episode, in place of comparing observations.
  Input clock;                  // int64: the emulator's frame number.
  Input targets;                // int64: the handle whose place each row takes, if it is live.
  const std::string_view* snapshots = nullptr;

  std::vector<double> bonuses;  // For each channel; check() fills it for pinned rows.
  int64_t first_ticket = 0;     // That of row 0, if rows wait.

  size_t env(size_t row) const {
    const size_t lane = width == 1 ? 0 : row % width;
    return env_ids ? env_ids[lane] : lane;
  }
  size_t stream(const Buffer& buffer, size_t row) const {
    return env(row) + (pinned ? buffer.options.num_envs : 0);
  }
  uint32_t end_flags(size_t row) const {
    return (terminated.flag(row) ? +kTerminated : 0) | (truncated.flag(row) ? +kTruncated : 0);
  }
};

[[noreturn]] inline void refuse(const char* name, const char* expected, double value) {
  char text[160];
  std::snprintf(text, sizeof text, "%s must be %s, got %g", name, expected, value);
  throw std::invalid_argument(text);
}

template <class T>
void require_within(const Input& input, size_t count, double low, const char* name) {
  for (size_t i = 0; i < count; ++i) {
    const double value = input.get<T>(i);
    if (value >= low && value <= DBL_MAX) continue;
    refuse(name, low == 0 ? "finite and at least 0" : "finite", value);
  }
}

// Returns the bonus that the pinned steps among them get.
inline double check_priorities(const Buffer& buffer, const Channel& channel, const Input& input,
                               size_t count, const char* name) {
  // The bits of a valid priority order as it does, and those of any other but -0 are greater.
  uint64_t greatest_bits = 0;
  for (size_t i = 0; i < count; ++i)
    greatest_bits = std::max(greatest_bits, input.get<uint64_t>(i));
  double greatest;
  std::memcpy(&greatest, &greatest_bits, sizeof greatest);
  if (std::signbit(greatest) || !std::isfinite(greatest)) {
    require_within<double>(input, count, 0, name);
    for (size_t i = 0; i < count; ++i) greatest = std::max(greatest, input.get<double>(i));
  }
  const double bonus = buffer.bonus(greatest);
  if (count > 0 && channel.prioritized() &&
      greatest + channel.options.epsilon + bonus > channel.limit) {
    refuse(name, "small enough for sums of priority**alpha to stay finite", greatest);
  }
  return bonus;
}

// Whether the row only resets its environment.
inline bool is_reset(const Buffer& buffer, const Steps& steps, size_t row) {
  if (!steps.may_hold_resets) return false;
  const Stream& stream = buffer.streams[steps.env(row)];
  if (stream.next_row != kResetIfClockWentBack) return stream.next_row == kReset;
  return !steps.clock || steps.clock.get<int64_t>(row) <= stream.clock;
}

inline void check_values(const Buffer& buffer, Steps& steps) {
  const Options& options = buffer.options;
  require_within<float>(steps.reward, steps.count, -DBL_MAX, "reward");
  if (options.duration_column != kNoColumn && steps.columns[options.duration_column]) {
    require_within<float>(steps.columns[options.duration_column], steps.count, 0, "duration");
  }
  if (options.return_column != kNoColumn && steps.columns[options.return_column]) {
    require_within<float>(steps.columns[options.return_column], steps.count, -DBL_MAX, "bootstrap");
  }
  for (size_t c = 0; steps.priorities && c < buffer.channels.size(); ++c) {
    const size_t count = steps.priorities[c] ? steps.count : 0;
    const double bonus =
        check_priorities(buffer, buffer.channels[c], steps.priorities[c], count, "priority");
    if (steps.pinned) steps.bonuses.push_back(bonus);
  }
}

inline void require_unpinned(const Buffer& buffer, const Input& handles, size_t count,
                             const char* name) {
  for (size_t i = 0; i < count; ++i) {
    const Slot slot = buffer.table.find(handles.get<int64_t>(i));
    if (slot != kNoSlot && buffer.table[slot].is(kPinned)) {
      throw std::invalid_argument(std::string(name) + " must not name a pinned step, got " +
                                  std::to_string(handles.get<int64_t>(i)));
    }
  }
}

inline void check(Buffer& buffer, Steps& steps) {
  check_values(buffer, steps);
  if (buffer.pinned) {
    size_t kept = 0;
    for (size_t i = 0; i < steps.count; ++i) kept += !is_reset(buffer, steps, i);
    buffer.require_room(kept, steps.pinned);
    if (steps.targets) require_unpinned(buffer, steps.targets, steps.count, "evict");
  }
  if (buffer.waiting) {
    steps.first_ticket = buffer.waiting->next_ticket;
    buffer.waiting->next_ticket += steps.count;
  }
}

// Gives a new step, from row `row` of a batch, its priority in each channel.
inline void set_first_priorities(Buffer& buffer, Slot slot, const Steps& steps, size_t row) {
  for (size_t c = 0; c < buffer.channels.size(); ++c) {
    const Channel& channel = buffer.channels[c];
    if (!channel.prioritized()) continue;
    double priority = channel.initial();
    if (steps.priorities && steps.priorities[c]) {
      priority = steps.priorities[c].get<double>(row) + channel.options.epsilon;
      if (steps.pinned) priority += steps.bonuses[c];
    }
    buffer.set_priority(c, slot, priority);
  }
}

// The row that the stream's next step may follow, or null.
inline const uint8_t* open_end(Buffer& buffer, size_t index) {
  const Stream& stream = buffer.streams[index];
  if (!stream.open) return nullptr;
  if (!buffer.waiting) return stream.last == kNoSlot ? nullptr : buffer.table.row(stream.last);
  const size_t size = buffer.waiting->size(index);
  return size == 0 ? nullptr : buffer.waiting->row(index, size - 1);
}

// Packs row `i` into the scratch row, header included.
inline const uint8_t* pack(Buffer& buffer, const Steps& steps, size_t i, size_t stream) {
  uint8_t* row = buffer.scratch_row();
  buffer.columns.pack(steps.columns, i, stream, row);
  bool follows = false;
  if (const uint8_t* before = open_end(buffer, stream); before && steps.first) {
    follows = !steps.first.flag(i);
  } else if (before) {
    follows = buffer.columns.follows(before, row, steps.columns, i);
    ++(follows ? buffer.counters.joins : buffer.counters.cuts);
  }
  Step& step = buffer.columns.step(row);
  step.serial = steps.first_ticket + i;
  step.stream = stream;
  step.reward = steps.reward.get<float>(i);
  step.flags = steps.end_flags(i) | (follows ? 0 : +kFirst) | (steps.pinned ? +kPinned : 0);
  return row;
}

// Notes what row `i` says of its environment's next row.
inline void advance(Buffer& buffer, const Steps& steps, size_t i) {
  const bool ended = steps.end_flags(i) != 0;
  const bool resets = steps.episode_end ? steps.episode_end.flag(i) : ended;
  buffer.streams[steps.stream(buffer, i)].open = !ended && !resets;
  if (!steps.may_hold_resets || !buffer.options.next_step_autoreset) return;
  // A lost life may be reported as a termination. Only the next frame number tells them apart.
  const bool sure = steps.episode_end || steps.truncated.flag(i) || !steps.clock;
  buffer.streams[steps.env(i)].next_row = !resets ? kTransition
                                          : sure  ? kReset
                                                  : kResetIfClockWentBack;
}

inline int64_t write_row(Buffer& buffer, const Steps& steps, size_t i) {
  const size_t stream = steps.stream(buffer, i);
  // All that may fail comes first. A signal handler may have used the room since check().
  if (buffer.pinned) buffer.require_room(1, steps.pinned);
  buffer.columns.reserve_row();
  if (buffer.waiting) buffer.waiting->reserve(stream);
  std::string snapshot(steps.snapshots ? steps.snapshots[i] : std::string_view());

  const uint8_t* row = pack(buffer, steps, i, stream);
  advance(buffer, steps, i);
  buffer.counters.inserts += !steps.pinned;
  if (buffer.waiting) {
    buffer.waiting->push(stream, row);
    return kNoHandle;
  }
  Slot slot = steps.targets ? buffer.table.find(steps.targets.get<int64_t>(i)) : kNoSlot;
  if (slot == kNoSlot || buffer.table[slot].is(kPinned)) slot = buffer.choose_slot();
  buffer.insert(row, slot);
  set_first_priorities(buffer, slot, steps, i);
  if (buffer.options.snapshots) buffer.set_snapshot(slot, std::move(snapshot));
  return buffer.table.handle(slot);
}

// Writes the rows in [begin, end) of a checked batch.
inline void write(Buffer& buffer, const Steps& steps, size_t begin, size_t end, int64_t* handles) {
  for (size_t i = begin; i < end; ++i) {
    Stream& stream = buffer.streams[steps.env(i)];
    if (is_reset(buffer, steps, i)) {
      stream.next_row = kTransition;
      handles[i] = kNoHandle;
    } else {
      handles[i] = write_row(buffer, steps, i);
    }
    if (steps.may_hold_resets) stream.clock = steps.clock ? steps.clock.get<int64_t>(i) : -1;
  }
}

inline void end_episode(Stream& stream) {
  stream.open = false;
  stream.next_row = kTransition;
  stream.clock = -1;
}

// Gives the live steps among steps.targets a new outcome, and new handles.
inline void replace(Buffer& buffer, Steps& steps, int64_t* handles) {
  check_values(buffer, steps);
  require_unpinned(buffer, steps.targets, steps.count, "handles");
  for (size_t i = 0; i < steps.count; ++i) {
    const Slot slot = buffer.table.find(steps.targets.get<int64_t>(i));
    handles[i] = kNoHandle;
    if (slot == kNoSlot) continue;
    buffer.columns.reserve_row();
    buffer.columns.overwrite(steps.columns, i, buffer.table.row(slot));
    buffer.renew(slot);
    buffer.table[slot].reward = steps.reward.get<float>(i);
    buffer.table[slot].flags = kFirst | steps.end_flags(i);
    set_first_priorities(buffer, slot, steps, i);
    handles[i] = buffer.table.handle(slot);
  }
}

// Overwrites the given columns of the live steps among steps.targets, and returns how many.
inline size_t set_columns(Buffer& buffer, const Steps& steps) {
  size_t live = 0;
  for (size_t i = 0; i < steps.count; ++i) {
    const Slot slot = buffer.table.find(steps.targets.get<int64_t>(i));
    if (slot == kNoSlot) continue;
    buffer.columns.reserve_row();
    buffer.columns.overwrite(steps.columns, i, buffer.table.row(slot));
    ++live;
  }
  return live;
}

// Updates up to kDrawBlock checked priorities, and returns how many handles were live.
inline size_t update_block(Buffer& buffer, size_t index, const int64_t* handles, const Input& given,
                           size_t count, double bonus) {
  const StepTable& table = buffer.table;
  Channel& channel = buffer.channels[index];
  int64_t slots[kDrawBlock];
  double priorities[kDrawBlock];
  const double epsilon = channel.options.epsilon;
  const double* stored = channel.prioritized() ? channel.priorities(false).values() : nullptr;
  size_t live = 0;
  for (size_t i = 0; i < count; ++i) {
    if (const size_t slot = table.slot_of(handles[i]); slot < table.size()) touch(&table[slot]);
  }
  for (size_t i = 0; i < count; ++i) {
    const Slot slot = table.find(handles[i]);
    if (slot == kNoSlot) continue;
    if (stored) prefetch(stored + slot);
    slots[live] = slot;
    priorities[live++] = given.get<double>(i) + epsilon;
  }
  if (!channel.prioritized()) return live;
  for (size_t i = 0; bonus > 0 && i < live; ++i) {
    if (table[slots[i]].is(kPinned)) priorities[i] += bonus;
  }
  channel.set(slots, priorities, live);
  if (buffer.evicts_by(index)) {
    for (size_t i = 0; i < live; ++i) buffer.eviction->set(slots[i], priorities[i]);
  }
  return live;
}

// Updates the checked priorities in [begin, end), and returns how many handles were live.
inline size_t update_priorities(Buffer& buffer, size_t channel, const int64_t* handles,
                                const Input& given, size_t begin, size_t end, double bonus) {
  size_t live = 0;
  for (; begin < end; begin += kDrawBlock) {
    live += update_block(buffer, channel, handles + begin, {given.at(begin), given.stride},
                         std::min(kDrawBlock, end - begin), bonus);
  }
  return live;
}

}  // namespace ecore::replay

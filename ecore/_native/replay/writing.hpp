// Adding steps, and changing stored ones.
//
// The steps have passed ValueChecks. Each operation checks the rest for its whole batch before the
// first change, and throws std::invalid_argument if it is refused. The state is whole after every
// row. Complexity: O(row bytes + log n) a step, plus what the eviction policy takes.
#pragma once

#include <string>

#include "replay/handles.hpp"
#include "replay/lock_step.hpp"
#include "replay/stream_checks.hpp"

namespace ecore::replay {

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
  check_against_streams(buffer, steps);
  if (buffer.pinned) {
    size_t kept = 0;
    for (size_t lane = 0; lane < std::min(steps.width, steps.count); ++lane) {
      Stream env = buffer.streams[steps.env(lane)];
      for (size_t row = lane; row < steps.count; row += steps.width) {
        kept += !only_resets(env, steps, row);
        note_row(buffer.options.autoreset, env, steps, row);
      }
    }
    buffer.require_room_to_accept(kept, steps.pinned);
    if (steps[kTargetInput]) require_unpinned(buffer, steps[kTargetInput], steps.count, "evict");
  }
  if (buffer.waiting) {
    steps.first_ticket = buffer.waiting->next_ticket;
    buffer.waiting->next_ticket += steps.count;
  }
}

// Whether row `i` goes on with the open episode that ends in the row `before`.
ECORE_INLINE bool goes_on(Buffer& buffer, const Steps& steps, const StepInputs& step,
                          const uint8_t* before, bool repeats) {
  if (steps[kFirstInput]) return !steps[kFirstInput].flag(step.row);
  const bool follows =
      repeats && buffer.columns.shared_obs_follows(step, buffer.scratch_row(), before);
  ++(follows ? buffer.counters.joins : buffer.counters.cuts);
  return follows;
}

inline int64_t write_row(Buffer& buffer, const Steps& steps, size_t i, size_t env) {
  const size_t stream = buffer.stream_of(env, steps.pinned);
  // All that may fail comes first. A signal handler may have used the room since check().
  if (buffer.pinned) buffer.require_room_to_accept(1, steps.pinned);
  buffer.columns.reserve_row();
  buffer.waiting ? buffer.waiting->reserve_push(stream) : buffer.reserve(1, steps.pinned);
  const auto snapshot = steps.snapshots.empty() ? std::string_view() : steps.snapshots[i];
  if (buffer.snapshots) buffer.snapshots->reserve_bytes(snapshot.size());

  Columns& columns = buffer.columns;
  uint8_t* scratch = buffer.scratch_row();
  const StepInputs step{steps.columns(), successor(buffer.streams[env], steps, i).leaves, i};
  const Outcome before = newest_row(buffer, stream);
  columns.store_shared(step, stream, before.row, scratch);
  const bool repeats = before.row && columns.plain_obs_equal(step, before.successor);
  const bool follows = before.row && buffer.streams[stream].open &&
                       goes_on(buffer, steps, step, before.row, repeats);
  if (buffer.cut_memory) note_link(buffer, steps, i, stream, before, follows);
  Step header{};
  header.stream = stream;
  header.reward = steps[kRewardInput].get<float>(i);
  header.flags = steps.end_flags(i) | (follows ? 0 : +kFirst) | (steps.pinned ? +kPinned : 0);
  const auto fill = [&](uint8_t* row, uint8_t* successor) {
    columns.pack(step, scratch, row, successor);
  };

  buffer.streams[stream].open = leaves_episode_open(steps, i);
  buffer.counters.inserts += !steps.pinned;
  if (buffer.waiting) {
    header.serial = steps.first_ticket + i;
    columns.step(scratch) = header;
    fill(scratch, scratch + columns.stride());
    buffer.waiting->push(stream, scratch);
    return kNoHandle;
  }
  Slot slot =
      steps[kTargetInput] ? buffer.table.find(steps[kTargetInput].get<int64_t>(i)) : kNoSlot;
  if (slot == kNoSlot || buffer.table[slot].is(kPinned)) slot = buffer.choose_slot();
  buffer.insert(slot, header, repeats, fill, &steps, i);
  if (buffer.snapshots) buffer.snapshots->set(slot, snapshot);
  return buffer.table.handle(slot);
}

// Writes the rows in [begin, end) of a checked batch.
inline void write(Buffer& buffer, const Steps& steps, size_t begin, size_t end, int64_t* handles) {
  const bool in_runs = LockStep::suits(buffer, steps);
  for (size_t i = begin; i < end; ++i) {
    if (in_runs && (i = LockStep(buffer, steps).write(i, end, handles)) == end) return;
    const size_t env = steps.env(i);
    const bool dropped = only_resets(buffer.streams[env], steps, i);
    handles[i] = dropped ? kNoHandle : write_row(buffer, steps, i, env);
    note_row(buffer.options.autoreset, buffer.streams[env], steps, i);
  }
}

// Some or all of a collector's rows could not be stored, and it has gone on. So its next rows
// follow no stored step, and whether they are resets depends on the last of these.
inline void skip(Buffer& buffer, const Steps& steps) {
  for (size_t i = steps.count - std::min(steps.width, steps.count); i < steps.count; ++i) {
    buffer.streams[buffer.stream_of(steps.env(i), steps.pinned)].open = false;
    note_row(buffer.options.autoreset, buffer.streams[steps.env(i)], steps, i);
  }
}

// The streams of the batch's environments: for each, the unpinned one and any pinned one.
inline std::vector<size_t> streams_of(const Buffer& buffer, const Steps& steps) {
  std::vector<size_t> streams;
  for (size_t first = 0; first < buffer.streams.size(); first += buffer.options.num_envs) {
    for (size_t lane = 0; lane < steps.width; ++lane) streams.push_back(first + steps.env(lane));
  }
  return streams;
}

inline void end_episodes(Buffer& buffer, const Steps& steps) {
  for (size_t stream : streams_of(buffer, steps)) end_episode(buffer.streams[stream]);
}

// For a buffer that has missed rows: says whether an environment's next row only resets it.
inline void expect_row(Buffer& buffer, size_t env, bool is_reset) {
  Stream& stream = buffer.streams.at(env);
  stream.next_row = is_reset ? kReset : kTransition;
  stream.final_hash = 0;
}

// Gives the live steps among the targets a new outcome, and new handles.
inline void replace(Buffer& buffer, const Steps& steps, int64_t* handles) {
  require_unpinned(buffer, steps[kTargetInput], steps.count, "handles");
  for (size_t i = 0; i < steps.count; ++i) {
    const Slot slot = buffer.table.find(steps[kTargetInput].get<int64_t>(i));
    handles[i] = kNoHandle;
    if (slot == kNoSlot) continue;
    buffer.reserve(1, 0);
    buffer.columns.reserve_row();
    buffer.renew(slot, steps, i);
    handles[i] = buffer.table.handle(slot);
  }
}

// Calls edit(slot, i) for the live steps among the targets in [begin, end), and returns how many
// there were. `offset` is the place in a row that it will write.
template <class Edit>
size_t edit_live(Buffer& buffer, const Input targets, size_t begin, size_t end, size_t offset,
                 Edit edit) {
  constexpr size_t kAhead = 24;
  StepTable& table = buffer.table;
  const Handles known(buffer);
  const size_t lookup = known.reads_rows() ? buffer.columns.header() : offset;
  size_t live = 0;
  for (size_t i = begin; i < end; ++i) {
    const size_t later = table.slot_of(targets.get<int64_t>(std::min(i + kAhead, end - 1)));
    if (later < table.size())
      prefetch(table.row(later) + offset), prefetch(table.row(later) + lookup);
    const Slot slot = known.find(targets.get<int64_t>(i));
    if (slot == kNoSlot) continue;
    table.changed.mark(slot);
    edit(slot, i);
    ++live;
  }
  return live;
}

// Overwrites the given columns or reward of the live steps among the targets in [begin, end), and
// returns how many there were.
inline size_t set_columns(Buffer& buffer, const Steps& steps, size_t begin, size_t end) {
  const bool moves_keys = buffer.index && steps.columns()[buffer.checks.key_column()->column()];
  const auto is_given = [](const Input& input) { return static_cast<bool>(input); };
  const Input *const inputs = steps.columns(), *const inputs_end = inputs + buffer.columns.size();
  const size_t given = std::count_if(inputs, inputs_end, is_given);
  const size_t first = std::find_if(inputs, inputs_end, is_given) - inputs;
  const Input targets = steps[kTargetInput], rewards = steps[kRewardInput];
  const size_t reward_at = buffer.columns.header() + offsetof(Step, reward);
  StepTable& table = buffer.table;

  // The usual edit is of one plain value, which needs only copying.
  const auto copy = [&](const Input values, size_t offset, size_t bytes) {
    return with_pieces(bytes, [&](auto pieces) {
      return edit_live(buffer, targets, begin, end, offset, [=, &table](Slot slot, size_t i) {
        pieces.copy(table.row(slot) + offset, values.at(i), bytes);
      });
    });
  };
  if (given == 0 && rewards) return copy(rewards, reward_at, sizeof(float));
  if (given == 1 && !rewards && !moves_keys && buffer.columns[first].is_plain()) {
    return copy(inputs[first], buffer.columns[first].offset, buffer.columns[first].stored_bytes);
  }
  return edit_live(buffer, targets, begin, end, reward_at, [&](Slot slot, size_t i) {
    buffer.columns.reserve_row();
    if (moves_keys) buffer.index->reserve({1, buffer.size(), buffer.num_pinned()});
    const Slot like = table[slot].previous == kNoSlot ? slot : table[slot].previous;
    buffer.columns.overwrite(inputs, i, table.row(slot), nullptr, table.row(like));
    if (moves_keys) buffer.index->on_insert(slot);
    if (rewards) table[slot].reward = rewards.get<float>(i);
  });
}

// Updates the checked priorities in [begin, end), and returns how many handles were live.
inline size_t update_priorities(Buffer& buffer, size_t channel, const int64_t* handles,
                                const double* given, double bonus, size_t begin, size_t end) {
  const StepTable& table = buffer.table;
  const double epsilon = buffer.checks.rule(channel).epsilon;
  const Handles known(buffer);
  size_t total = 0;
  const auto update_blocks = [&](auto& sampler) {
    for (; begin < end; begin += kDrawBlock) {
      const size_t stop = std::min(end, begin + kDrawBlock);
      for (size_t i = begin; known.reads_rows() && i < stop; ++i) {
        if (size_t slot = table.slot_of(handles[i]); slot < table.size()) load_line(&table[slot]);
      }
      int64_t slots[kDrawBlock];
      double priorities[kDrawBlock];
      size_t live = 0;
      for (size_t i = begin; i < stop; ++i) {
        const Slot slot = known.find(handles[i]);
        if (slot == kNoSlot) continue;
        slots[live] = slot;
        priorities[live++] = given[i] + epsilon;
      }
      for (size_t i = 0; bonus > 0 && i < live; ++i) {
        if (table[slots[i]].is(kPinned)) priorities[i] += bonus;
      }
      sampler.update(slots, priorities, live);
      if (buffer.evicts_by(channel)) buffer.eviction->set(slots, priorities, live);
      total += live;
    }
  };
  std::visit(update_blocks, buffer.samplers[channel]);
  return total;
}

}  // namespace ecore::replay

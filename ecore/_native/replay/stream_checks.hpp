// Holds new steps, and draws of windows, against what a buffer's streams have stored.
//
// The checks change no step or stream, and throw std::invalid_argument.
// Complexity: that of step_checks.hpp. Where links matter, a call with several time steps, or any
// call after a cut, also compares each row's obs with the next_obs before it.
#pragma once

#include "replay/buffer.hpp"
#include "replay/step_checks.hpp"

namespace ecore::replay {

// The stream's newest row, stored or waiting, if there is one.
ECORE_INLINE Outcome newest_row(Buffer& buffer, size_t index) {
  const Stream& stream = buffer.streams[index];
  if (!buffer.waiting) {
    if (stream.last == kNoSlot) return {};
    const uint8_t* row = buffer.table.row(stream.last);
    return {row, buffer.successors.of(row)};
  }
  const size_t size = buffer.waiting->size(index);
  if (size == 0) return {};
  const uint8_t* row = buffer.waiting->row(index, size - 1);
  return {row, buffer.columns.packed_successor(row)};
}

// The History of step_checks.hpp, for the rows of a batch's first time step.
struct StoredHistory {
  Buffer& buffer;
  const Steps& steps;

  size_t stream(size_t row) const { return buffer.stream_of(steps.env(row), steps.pinned); }
  const Stream& env(size_t row) const { return buffer.streams[steps.env(row)]; }
  Outcome newest(size_t row) const { return newest_row(buffer, stream(row)); }
  bool has_last(size_t row) const { return newest(row).row; }
  bool is_open(size_t row) const { return buffer.streams[stream(row)].open && newest(row).row; }

  bool follows(size_t row, size_t leaf) const {
    const Column& next_obs = buffer.columns[steps.obs_leaves() + leaf];
    const uint8_t* obs = steps.columns()[leaf].at(row);
    const Outcome last = newest(row);
    if (next_obs.blobs) return next_obs.blob(last.row) == steps.columns()[leaf].view(row);
    if (!next_obs.frames)
      return !std::memcmp(last.successor + next_obs.offset, obs, next_obs.value_bytes);
    return next_obs.frames->continues(stream(row), obs) ||
           next_obs.frames->equals(next_obs.ids(last.row), obs);
  }
};

// Tells the memory of cuts about a row that is being written.
inline void note_link(Buffer& buffer, const Steps& steps, size_t row, size_t stream, Outcome before,
                      bool follows) {
  CutMemory& memory = *buffer.cut_memory;
  if (follows || steps[kFirstInput]) return memory.note_join();
  if (buffer.waiting) buffer.cuts_before_call->keep_tables(memory);
  const uint64_t obs = given_hash(buffer.columns, obs_of(steps), row);
  if (!before.row || !buffer.streams[stream].open) return memory.note_start(obs);
  memory.note_cut(stream, stored_hash(buffer.columns, steps.obs_leaves(), before), obs);
}

inline void refuse_mixed_rows(StoredHistory& history) {
  const auto& [buffer, steps] = history;
  // A batch's later rows are also held against its own earlier cuts, on a copy of the memory.
  const bool is_long = steps.count > steps.width;
  if (steps[kFirstInput] || !(is_long || buffer.cut_memory->has_cuts())) return;
  const auto copy = is_long ? std::make_unique<CutMemory>(*buffer.cut_memory) : nullptr;
  for (size_t row = 0; row < steps.count; ++row) {
    const bool is_first_time = row < steps.width;
    if (is_cut(history, steps, row)) {
      const uint64_t obs = given_hash(buffer.columns, obs_of(steps), row);
      if ((copy ? copy : buffer.cut_memory)->shows_turns(history.stream(row), obs)) {
        refuse_mixed_stream("the step" + steps.place(row));
      }
      if (!copy) continue;
      const uint64_t left_at =
          is_first_time ? stored_hash(buffer.columns, steps.obs_leaves(), history.newest(row))
                        : given_hash(buffer.columns, next_obs_of(steps), row - steps.width);
      copy->note_cut(history.stream(row), left_at, obs);
    } else if (copy) {
      const bool follows =
          is_first_time ? history.is_open(row) : leaves_episode_open(steps, row - steps.width);
      follows ? copy->note_join()
              : copy->note_start(given_hash(buffer.columns, obs_of(steps), row));
    }
  }
}

inline void check_against_streams(Buffer& buffer, const Steps& steps) {
  StoredHistory history{buffer, steps};
  StepChecks(buffer.options, history, steps, buffer.counters.cuts <= buffer.counters.joins).run();
  if (buffer.cut_memory) refuse_mixed_rows(history);
}

// Call it before windows or sequences are drawn. The first such draw after a cut looks through the
// stored steps once, and from then on each new step is checked.
inline void require_unmixed_streams(Buffer& buffer) {
  if (buffer.cut_memory || buffer.counters.cuts == 0) return;
  auto memory = std::make_unique<CutMemory>();
  const StepTable& table = buffer.table;
  const size_t leaves = buffer.options.obs.size();
  for (Slot slot : table.by_age([](const Step& step) { return step.is(kFirst); })) {
    const Step& step = table[slot];
    const uint64_t obs = stored_hash(buffer.columns, leaves, {table.row(slot), nullptr});
    if (step.previous == kNoSlot || table[step.previous].ends_episode()) {
      memory->note_start(obs);
      continue;
    }
    if (!table[step.previous].is(kFirst)) memory->note_join();
    if (memory->shows_turns(step.stream, obs)) refuse_mixed_stream("a stored step");
    const uint8_t* before = table.row(step.previous);
    const Outcome left_at{before, buffer.successors.of(before)};
    memory->note_cut(step.stream, stored_hash(buffer.columns, leaves, left_at), obs);
  }
  buffer.cut_memory = std::move(memory);
}

}  // namespace ecore::replay

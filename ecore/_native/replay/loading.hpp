// Checks state that came from a file, and rebuilds all that is derived from it.
//
// The caller fills the rows, streams and counters of a new Buffer with untrusted bytes, and then
// calls these in their order here. They throw std::invalid_argument, naming what is impossible.
// Complexity: O(n), or O(n log n) with pinned steps or episodes.
#pragma once

#include <cmath>
#include <stdexcept>

#include "replay/reading.hpp"
#include "replay/writing.hpp"

namespace ecore::replay {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// What stored and waiting rows have in common.
inline void adopt_row(Buffer& buffer, const uint8_t* row) {
  const Options& options = buffer.options;
  const Step& step = buffer.columns.step(row);
  require((step.flags & ~(kTerminated | kTruncated | kFirst | kPinned)) == 0,
          "a step has unknown flags");
  require(step.stream < buffer.streams.size(), "a step's stream is out of range");
  require(step.is(kPinned) == (step.stream >= options.num_envs),
          "a step's pinned flag does not match its stream");
  require(std::isfinite(step.reward), "a reward is not finite");
  if (options.duration_column != kNoColumn) {
    require(std::isfinite(buffer.duration(row)) && buffer.duration(row) >= 0,
            "a duration is negative or not finite");
  }
  if (options.scored()) {
    const double score = buffer.columns[options.score_column].get<double>(row);
    require(std::isfinite(score) && score >= 0, "a score is negative or not finite");
  }
  buffer.columns.adopt(row);
}

// Takes `count` rows that wait in their streams.
inline void load_waiting(Buffer& buffer, uint8_t* rows, size_t count) {
  WaitingRoom& room = *buffer.waiting;
  for (size_t i = 0; i < count; ++i) {
    uint8_t* row = rows + i * buffer.columns.stride();
    adopt_row(buffer, row);
    Step& step = buffer.columns.step(row);
    const size_t before = room.size(step.stream);
    require(step.is(kFirst) || (before > 0 && !room.step(step.stream, before - 1).ends_episode()),
            "a waiting step follows no open episode");
    step.serial = room.next_ticket++;
    room.push(step.stream, row);
  }
}

inline void load_links(StepTable& table) {
  for (Slot slot = 0; slot < table.size(); ++slot) {
    const Step& step = table[slot];
    if (step.next == kNoSlot) continue;
    require(step.next < table.size(), "a link is out of range");
    const Step& next = table[step.next];
    require(next.serial > step.serial, "a link does not lead to a newer step");
    require(next.stream == step.stream, "a link joins two streams");
    require(next.previous == kNoSlot, "two links lead to one step");
    require(next.is(kFirst) || !step.ends_episode(), "an episode goes on after its end");
    table.link(slot, step.next);
  }
}

inline void check_streams(Buffer& buffer) {
  const StepTable& table = buffer.table;
  for (size_t index = 0; index < buffer.streams.size(); ++index) {
    const Stream& stream = buffer.streams[index];
    require(stream.open <= 1 && stream.next_row <= kResetIfClockWentBack &&
                (stream.next_row == kTransition || buffer.options.next_step_autoreset),
            "a stream's state is unknown");
    require(stream.last == kNoSlot ||
                (stream.last < table.size() && table[stream.last].stream == index &&
                 table[stream.last].next == kNoSlot),
            "a stream's newest step is not its own");
    const uint8_t* end = open_end(buffer, index);
    require(!end || !buffer.columns.step(end).ends_episode(), "an open episode has ended");
  }
}

inline void load_steps(Buffer& buffer) {
  StepTable& table = buffer.table;
  require(buffer.cursor < table.capacity() && (table.full() || buffer.cursor == 0),
          "the cursor is out of range");
  for (Slot slot = 0; slot < table.size(); ++slot) {
    adopt_row(buffer, table.row(slot));
    Step& step = table[slot];
    require(step.serial >= 0 && step.serial < table.next_serial, "a serial is out of range");
    step.previous = kNoSlot;
  }
  buffer.columns.finish_load();
  load_links(table);
  check_streams(buffer);
  if (buffer.options.snapshots) buffer.snapshots.resize(table.size());
  if (!buffer.pinned) return;
  for (Slot slot : table.by_age([](const Step& step) { return step.is(kPinned); })) {
    buffer.pinned->add(slot);
  }
}

// Steps with equal labels, one for each slot, share an episode.
inline void load_episodes(Buffer& buffer, const uint32_t* labels) {
  std::vector<Slot> newest(buffer.table.size(), kNoSlot);
  for (Slot slot : slots_by_age(buffer)) {
    require(labels[slot] < newest.size(), "an episode's label is out of range");
    const Slot sibling = std::exchange(newest[labels[slot]], slot);
    buffer.episodes->add(slot, sibling, buffer.episode_mass(slot));
  }
}

// Takes a channel's priorities for the slots from `first` on.
inline void load_priorities(Buffer& buffer, size_t index, size_t first, const double* priorities,
                            const double* masses, size_t count) {
  Channel& channel = buffer.channels[index];
  for (size_t i = 0; i < count; ++i) {
    require(priorities[i] >= 0 && priorities[i] <= channel.max_seen, "a priority is out of range");
    require(priorities[i] == 0 ? masses[i] == 0
                               : masses[i] >= kLeastPower && masses[i] <= kGreatestPower,
            "a priority's mass is out of range");
  }
  channel.assign(first, priorities, masses, count);
  if (!buffer.evicts_by(index)) return;
  for (size_t i = 0; i < count; ++i) buffer.eviction->set(first + i, priorities[i]);
}

}  // namespace ecore::replay

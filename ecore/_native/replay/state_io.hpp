// Shows a buffer's state to a saver, and checks and completes the state that a loader brings.
//
// A loader fills the rows and streams of a new Buffer with untrusted bytes, and calls the load
// functions in their order here. They throw std::invalid_argument, naming what is impossible.
// Complexity: O(n), or O(n log n) with pinned steps or episodes.
#pragma once

#include <cmath>
#include <stdexcept>

#include "replay/writing.hpp"

namespace ecore::replay {

// Memory that is saved and loaded as it is, and never moves.
struct RawState {
  size_t stride, header;  // The bytes of a row, and where its Step lies in them.
  size_t packed_bytes;    // Those of a waiting row, whose plain next_obs starts at `stride`.
  Stream* streams;
  size_t num_streams;
  uint64_t* random;
};

inline RawState raw_state(Buffer& buffer) {
  return {buffer.columns.stride(), buffer.columns.header(), buffer.columns.packed_bytes(),
          buffer.streams.data(),   buffer.streams.size(),   buffer.random.state};
}

inline uint8_t* rows_of(Buffer& buffer) { return buffer.table.data(); }
inline Column column_of(const Buffer& buffer, size_t index) { return buffer.columns[index]; }
inline Snapshots* snapshots_of(Buffer& buffer) { return &*buffer.snapshots; }

inline const double* saved_array(const Buffer& buffer, size_t channel, size_t index) {
  return std::visit([&](const auto& sampler) { return sampler.saved_array(index); },
                    buffer.samplers[channel]);
}

// Copies the waiting rows, stream after stream.
inline void copy_waiting(Buffer& buffer, uint8_t* out) {
  for (size_t stream = 0; stream < buffer.streams.size(); ++stream) {
    const size_t bytes = buffer.waiting->size(stream) * buffer.columns.packed_bytes();
    if (bytes > 0) out = std::copy_n(buffer.waiting->row(stream, 0), bytes, out);
  }
}

inline ChangedRows* changed_steps(Buffer& buffer) { return &buffer.table.changed; }
inline ChangedRows* changed_priorities(Buffer& buffer, size_t channel) {
  return &buffer.sampler(channel).changed;
}

// A file holds a step's plain next_obs only where memory does: where no later obs repeats it.
inline size_t num_kept_next_obs(const Buffer& buffer) { return buffer.successors.num_copies(); }
inline bool keeps_next_obs(const Buffer& buffer, size_t slot) {
  return buffer.successors.has_copy(slot);
}

// Copies one plain next_obs column of these slots.
inline void copy_next_obs(const Buffer& buffer, size_t index, const int64_t* slots, size_t count,
                          uint8_t* out) {
  const Column& column = buffer.columns[index];
  for (size_t i = 0; i < count; ++i) {
    const uint8_t* value = buffer.successors.of(buffer.table.row(slots[i])) + column.offset;
    out = std::copy_n(value, column.value_bytes, out);
  }
}

// Steps with equal labels share an episode.
inline void label_episodes(const Buffer& buffer, size_t begin, size_t end, uint32_t* labels) {
  for (size_t slot = begin; slot < end; ++slot) *labels++ = buffer.episodes->newest(slot);
}

struct SavedCounters {
  Slot cursor;
  uint32_t first_generation;
  int64_t next_serial, inserts, samples, cuts, joins;
};

inline SavedCounters save_counters(const Buffer& buffer) {
  const auto [inserts, samples, cuts, joins] = buffer.counters;
  const StepTable& table = buffer.table;
  return {buffer.cursor, table.first_generation, table.next_serial, inserts, samples, cuts, joins};
}

inline double max_seen(Buffer& buffer, size_t channel) { return buffer.sampler(channel).max_seen; }

inline void load_counters(Buffer& buffer, const SavedCounters& saved) {
  buffer.cursor = saved.cursor;
  buffer.table.first_generation = saved.first_generation;
  buffer.table.next_serial = saved.next_serial;
  buffer.counters = {saved.inserts, saved.samples, saved.cuts, saved.joins};
}

// Returns 0 if the buffer has had no need of one.
inline size_t save_cut_memory(const Buffer& buffer, uint64_t* words) {
  return buffer.cut_memory ? buffer.cut_memory->save(words) : 0;
}

inline void load_cut_memory(Buffer& buffer, const uint64_t* words, size_t count) {
  if (!buffer.cut_memory) buffer.cut_memory = std::make_unique<CutMemory>();
  buffer.cut_memory->load(words, count);
}

inline void load_channel(Buffer& buffer, size_t channel, double max_seen, int64_t batches) {
  require(max_seen >= 1 && max_seen <= std::min(buffer.checks.rule(channel).limit, DBL_MAX),
          "a channel's greatest priority is out of range");
  buffer.sampler(channel).max_seen = max_seen;
  buffer.sampler(channel).batches = batches;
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
  for (size_t k = 0; k < options.reward_size(); ++k) {
    require(std::isfinite(buffer.columns[options.reward_column].get<float>(row, k)),
            "a reward is not finite");
  }
  if (options.duration_column != kNoColumn) {
    require(std::isfinite(buffer.duration(row)) && buffer.duration(row) >= 0,
            "a duration is negative or not finite");
  }
  if (options.scored()) {
    const double score = buffer.columns[options.score_column].get<double>(row);
    require(std::isfinite(score) && score >= 0, "a score is negative or not finite");
  }
  if (const KeyColumn* keys = buffer.checks.key_column()) {
    require(keys->fault(row + buffer.columns[keys->column()].offset).empty(),
            "a key of the index is out of range, or is a zero vector under the cosine metric");
  }
  buffer.columns.adopt(row);
}

// Takes `count` rows that wait in their streams.
inline void load_waiting(Buffer& buffer, uint8_t* rows, size_t count) {
  WaitingRoom& room = *buffer.waiting;
  for (size_t i = 0; i < count; ++i) {
    uint8_t* row = rows + i * buffer.columns.packed_bytes();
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
    const bool resets_next = buffer.options.autoreset == Autoreset::next_step;
    const bool fits_mode =
        resets_next ? stream.next_row < kFreshStart : stream.next_row == kFreshStart;
    require(stream.open <= 1 && (stream.next_row == kTransition || fits_mode),
            "a stream's state is unknown");
    require(stream.last == kNoSlot ||
                (stream.last < table.size() && table[stream.last].stream == index &&
                 table[stream.last].next == kNoSlot),
            "a stream's newest step is not its own");
    const uint8_t* end = newest_row(buffer, index).row;
    require(!stream.open || !end || !buffer.columns.step(end).ends_episode(),
            "an open episode has ended");
  }
}

// Makes room for the rows that load_steps() will find.
inline void resize_rows(Buffer& buffer, size_t size) {
  buffer.table.resize(size);
  buffer.reserve(0, 0);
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
  for (Slot slot = 0; slot < table.size(); ++slot) {
    if (table[slot].next == kNoSlot) buffer.successors.own(slot);
  }
  check_streams(buffer);
  if (buffer.snapshots) buffer.snapshots->resize(table.size());
  if (!buffer.pinned) return;
  for (Slot slot : table.by_age([](const Step& step) { return step.is(kPinned); })) {
    buffer.pinned->on_insert(slot);
  }
}

// Takes one plain next_obs column for these slots. A step gets a copy only where a
// value is not the next step's obs.
inline void load_next_obs(Buffer& buffer, size_t index, const int64_t* slots, size_t count,
                          const uint8_t* values) {
  const size_t offset = buffer.columns[index].offset, bytes = buffer.columns[index].value_bytes;
  for (size_t i = 0; i < count && bytes > 0; ++i, values += bytes) {
    const Slot slot = slots[i];
    const uint8_t* known = buffer.successors.of(buffer.table.row(slot)) + offset;
    if (std::memcmp(known, values, bytes) == 0) continue;
    std::memcpy(buffer.successors.own(slot) + offset, values, bytes);
  }
}

// Where a final observation's hash is not recorded, the stream's newest step may still show it.
// If the last episode was not admitted, that step is an older one's, and a reset row is refused.
inline void complete_final_hashes(Buffer& buffer) {
  for (Stream& stream : buffer.streams) {
    if (stream.next_row == kTransition || stream.final_hash != 0 || stream.last == kNoSlot)
      continue;
    if (!buffer.table[stream.last].ends_episode()) continue;
    const uint8_t* row = buffer.table.row(stream.last);
    const Outcome last{row, buffer.successors.of(row)};
    for (size_t c = 0; c < buffer.options.obs.size(); ++c) {
      std::vector<uint8_t> value(buffer.columns[c].value_bytes);
      std::vector<uint8_t*> outputs(buffer.options.obs.size());
      outputs[c] = value.data();
      buffer.columns.copy_observations(&last, 1, outputs.data(), 0);
      stream.final_hash = hash_bytes(stream.final_hash, value.data(), value.size());
    }
  }
}

// Takes the labels of label_episodes(), one for each slot.
inline void load_episodes(Buffer& buffer, const uint32_t* labels) {
  std::vector<Slot> newest(buffer.table.size(), kNoSlot);
  for (Slot slot : buffer.table.by_age()) {
    require(labels[slot] < newest.size(), "an episode's label is out of range");
    const Slot sibling = std::exchange(newest[labels[slot]], slot);
    buffer.episodes->add(slot, sibling);
  }
}

// Gives a channel's sampler its saved arrays, for the slots from `first` on.
inline void load_sampler(Buffer& buffer, size_t channel, size_t first, size_t count,
                         const double* const* arrays) {
  const auto load = [&](auto& sampler) {
    sampler.load(first, count, arrays);
    if (!buffer.evicts_by(channel)) return;
    for (Slot slot = first; slot < first + count; ++slot) {
      buffer.eviction->set(slot, sampler.priority(slot));
    }
  };
  std::visit(load, buffer.samplers[channel]);
}

}  // namespace ecore::replay

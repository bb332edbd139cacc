// Copies sequences out of the table, with their padding.
//
// Like windows, a block of them follows its links one step at a time.
// Complexity: O(positions + bytes copied).
#pragma once

#include <algorithm>
#include <vector>

#include "replay/outputs.hpp"
#include "replay/row_fetcher.hpp"

namespace ecore::replay {

// The slots of `count` sequences, one after another, with kNoSlot for padding.
inline std::vector<Slot> follow_sequences(const StepTable& table, SequenceShape shape,
                                          const int64_t* starts, size_t count) {
  const size_t span = shape.span();
  std::vector<Slot> slots(count * span, kNoSlot);
  const auto visit = [&](size_t position, Slot slot) {
    slots[position] = slot;
    if (slot != kNoSlot) prefetch(&table[slot]);
  };
  for (size_t i = 0; i < count; ++i) visit(i * span + shape.burn_in, starts[i]);
  for (size_t t = shape.burn_in + 1; t < span; ++t) {
    for (size_t at = t; at < slots.size(); at += span) {
      if (slots[at - 1] != kNoSlot) visit(at, shape.after(table[slots[at - 1]]));
    }
  }
  for (size_t t = shape.burn_in; t-- > 0;) {
    for (size_t at = t; at < slots.size(); at += span) {
      if (slots[at + 1] != kNoSlot) visit(at, shape.before(table[slots[at + 1]]));
    }
  }
  return slots;
}

// The same slots, with each sequence's nearest step in place of its padding.
inline std::vector<Slot> padded_with_edges(std::vector<Slot> slots, SequenceShape shape) {
  for (size_t begin = 0; begin < slots.size(); begin += shape.span()) {
    Slot* sequence = &slots[begin];
    for (size_t t = shape.burn_in + 1; t < shape.span(); ++t) {
      if (sequence[t] == kNoSlot) sequence[t] = sequence[t - 1];
    }
    for (size_t t = shape.burn_in; t-- > 0;) {
      if (sequence[t] == kNoSlot) sequence[t] = sequence[t + 1];
    }
  }
  return slots;
}

// Fills all_obs, in which a sequence has one position more, for its last step's next_obs. `slots`
// are as follow_sequences() gives them, and `shown` are those whose data each position has.
inline void copy_all_obs(const Buffer& buffer, const ReadOptions& reading,
                         const std::vector<Slot>& slots, const Slot* shown, uint8_t* const* outputs,
                         size_t first) {
  const size_t span = reading.sequence.span();
  const Outcome zeros{buffer.zero_row(), nullptr};
  Outcome block[kBlock];
  size_t filled = 0;
  first *= span + 1;
  for (size_t begin = 0; begin < slots.size(); begin += span) {
    size_t end = span;
    while (slots[begin + end - 1] == kNoSlot) --end;
    const uint8_t* last = buffer.table.row(slots[begin + end - 1]);
    for (size_t t = 0; t <= span; ++t) {
      if (t < end) {
        const Slot slot = shown[begin + t];
        block[filled++] = slot == kNoSlot ? zeros : Outcome{buffer.table.row(slot), nullptr};
      } else if (t == end || reading.pad_with_edge) {
        block[filled++] = {last, buffer.successors.of(last)};
      } else {
        block[filled++] = zeros;
      }
      if (filled < kBlock) continue;
      buffer.columns.copy_observations(block, filled, outputs, first);
      first += std::exchange(filled, 0);
    }
  }
  if (filled > 0) buffer.columns.copy_observations(block, filled, outputs, first);
}

inline void read_sequences(const Buffer& buffer, const ReadOptions& reading, const int64_t* starts,
                           size_t count, const Outputs& out, size_t first) {
  const std::vector<Slot> all = follow_sequences(buffer.table, reading.sequence, starts, count);
  std::vector<Slot> with_edges;
  if (reading.pad_with_edge) with_edges = padded_with_edges(all, reading.sequence);
  const Slot* shown = reading.pad_with_edge ? with_edges.data() : all.data();
  const uint8_t *rows[kBlock], *successors[kBlock];
  for (size_t done = 0; done < all.size(); done += kBlock) {
    const Slot *slots = &all[done], *sources = shown + done;
    const size_t block = std::min(kBlock, all.size() - done);
    const size_t position = first * reading.sequence.span() + done;
    for (size_t i = 0; i < block; ++i) {
      rows[i] = sources[i] == kNoSlot ? buffer.zero_row() : buffer.table.row(sources[i]);
    }
    RowFetcher(buffer.table, 0, buffer.columns.used())(rows, block);
    for (size_t i = 0; i < block; ++i) {
      successors[i] = sources[i] == kNoSlot ? rows[i] : buffer.successors.of(rows[i]);
      prefetch(successors[i]);
    }
    out.fill<bool>(kValidOutput, position, block, [&](size_t i) { return slots[i] != kNoSlot; });
    out.fill<int64_t>(kStepHandleOutput, position, block, [&](size_t i) {
      return slots[i] == kNoSlot ? kNoHandle : buffer.table.handle(slots[i]);
    });
    copy_steps(buffer, rows, successors, block, out, position);
  }
  uint8_t* const* all_obs = out.arrays + kColumnsOutput + buffer.columns.size();
  if (std::any_of(all_obs, all_obs + buffer.options.obs.size(),
                  [](uint8_t* array) { return array; })) {
    copy_all_obs(buffer, reading, all, shown, all_obs, first);
  }
}

}  // namespace ecore::replay

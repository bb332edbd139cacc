// Writes runs of usual rows into a plain ring, with little work for each.
//
// A row is usual if it has no flag, and starts where its environment's stored episode left off.
// Such rows fill consecutive slots, so the samplers hear of a whole run at once. Any other row is
// left to write_row(), and either way the buffer ends up with the same bytes. Complexity: O(row
// bytes) a step.
#pragma once

#include <algorithm>

#include "replay/buffer.hpp"
#include "replay/short_values.hpp"

namespace ecore::replay {

class LockStep {
 public:
  // Whether the buffer has only rows of plain arrays, and nothing that must hear of each one.
  static bool suits(const Buffer& buffer, const Steps& steps) {
    return !buffer.has_policies() && buffer.columns.are_all_plain() &&
           buffer.columns.plain_obs_bytes() > 0 && buffer.samplers_take_runs &&
           buffer.columns.size() <= kMaxColumns && !steps[kFrameNumberInput];
  }

  ECORE_INLINE LockStep(Buffer& buffer, const Steps& steps)
      : buffer_(buffer), steps_(steps), leaves_(steps.obs_leaves()), count_(buffer.columns.size()) {
    for (size_t c = 0; c < count_; ++c) {
      const Input& input = steps.columns()[c];
      const Column& column = buffer.columns[c];
      parts_[c] = {input ? input.data : buffer.zero_row(), input ? input.stride : 0, column.offset,
                   column.stored_bytes};
    }
  }

  // Writes the usual rows from `begin` on, and returns the first row that it left.
  size_t write(size_t begin, size_t end, int64_t* handles) {
    while (begin < end) {
      const StepTable& table = buffer_.table;
      const Slot first = table.full() ? buffer_.cursor : table.size();
      const size_t room = std::min<size_t>(kDrawBlock, table.capacity() - first);
      const size_t stop = next_flagged(begin, std::min(end, begin + room));
      if (stop == begin) break;
      if (!table.full()) buffer_.reserve(stop - begin, 0);
      const size_t count = leaves_ == 1 && count_ == 3
                               ? fill<1, 3>(first, begin, stop, handles + begin)
                               : fill<0, 0>(first, begin, stop, handles + begin);
      if (count > 0) announce(first, begin, count, handles + begin);
      begin += count;
      if (count < room) break;
    }
    return begin;
  }

 private:
  static constexpr size_t kMaxColumns = 32;
  static constexpr size_t kBytesAhead = 2048;

  // One column's input, and its place in a row or a successor.
  struct Part {
    const uint8_t* data;
    size_t stride, offset, bytes;

    const uint8_t* at(size_t row) const { return data + row * stride; }
  };

  size_t next_flagged(size_t begin, size_t end) const {
    for (const InputName name :
         {kTerminatedInput, kTruncatedInput, kEpisodeEndInput, kFirstInput}) {
      const Input flags = steps_[name];
      if (!flags) continue;
      size_t row = begin;
      while (flags.stride == 1 && row + 8 <= end && flags.get<uint64_t>(row) == 0) row += 8;
      while (row < end && !*flags.at(row)) ++row;
      end = row;
    }
    return end;
  }

  // Stores rows in the slots from `first` on, until one is not usual, and returns how many. The
  // commonest numbers of obs leaves and of columns are constants, and 0 stands for any number.
  template <size_t kLeaves, size_t kCount>
  size_t fill(const Slot first, const size_t begin, const size_t end, int64_t* handles) {
    StepTable& table = buffer_.table;
    // A store of bytes may change anything whose address is known, so the loop works on copies.
    const size_t leaves = kLeaves ? kLeaves : leaves_, count = kCount ? kCount : count_;
    Part copies[kCount ? kCount : 1];
    std::copy_n(parts_, kCount, copies);
    const Part* const parts = kCount ? copies : parts_;
    const Input rewards = steps_[kRewardInput];
    const size_t stride = table.stride(), header = buffer_.columns.header(), width = steps_.width;
    const int64_t* const env_ids = steps_.env_ids.empty() ? nullptr : steps_.env_ids.data();
    Stream* const streams = buffer_.streams.data();
    uint8_t* const rows = table.data();
    const auto step_at = [=](Slot slot) -> Step& {
      return *reinterpret_cast<Step*>(rows + slot * stride + header);
    };
    const bool evicts = table.full();
    const int64_t first_serial = table.next_serial;

    Slot slot = first;
    for (size_t i = begin, lane = steps_.lane(begin); i < end; ++i, ++slot) {
      const uint32_t env = env_ids ? env_ids[lane] : lane;
      lane = lane + 1 == width ? 0 : lane + 1;
      Stream& stream = streams[env];
      const Slot before = stream.last;
      if (!stream.open || stream.next_row != kTransition || stream.frame_number >= 0) break;
      if (before == kNoSlot || before == slot) break;
      uint8_t *const row = rows + slot * stride, *const row_before = rows + before * stride;
      for (size_t at = 0; at < std::min(stride, kBytesAhead); at += kCacheLine) {
        prefetch(row + kBytesAhead + at);
      }
      uint8_t* const successor = buffer_.successors.copy_of(row_before);
      bool follows = true;
      for (size_t c = 0; c < leaves && follows; ++c) {
        follows = values_equal(parts[c].at(i), successor + parts[c].offset, parts[c].bytes);
      }
      if (!follows) break;

      Step& step = step_at(slot);
      uint32_t generation = table.first_generation;
      if (evicts) {
        // A ring's oldest step has none before it. One that ends its stream takes the long way.
        if (step.previous != kNoSlot || step.next == kNoSlot) break;
        generation = step.generation + 1;
        step_at(step.next).previous = kNoSlot;
        buffer_.successors.release(row);
        table.changed.mark(slot);
      } else {
        table.resize(slot + 1);
      }
      step = {first_serial + (slot - first), generation, env, before, kNoSlot,
              rewards.get<float>(i),         0};
      *handles++ = table.handle(slot, generation);
      step_at(before).next = slot;
      step_at(before).flags |= kContinues;
      table.changed.mark(before);
      stream.last = slot;
      buffer_.successors.hand_on(row_before, row);
      for (size_t c = 0; c < count; ++c) {
        uint8_t* const place = c >= leaves && c < 2 * leaves ? successor : row;
        copy_value(place + parts[c].offset, parts[c].at(i), parts[c].bytes);
      }
    }
    table.next_serial += slot - first;
    if (evicts) buffer_.cursor = slot == table.size() ? 0 : slot;
    return slot - first;
  }

  void announce(Slot first, size_t begin, size_t count, const int64_t* handles) {
    int64_t largest = buffer_.largest_handle;
    for (size_t i = 0; i < count; ++i) largest = std::max(largest, handles[i]);
    buffer_.largest_handle = largest;
    buffer_.counters.inserts += count;
    if (!steps_[kFirstInput]) buffer_.counters.joins += count;
    if (buffer_.cut_memory) buffer_.cut_memory->note_join(count);
    for (size_t c = 0; c < buffer_.samplers.size(); ++c) {
      double priorities[kDrawBlock];
      const Input& given = steps_.priority(c);
      for (size_t i = 0; given && i < count; ++i) {
        priorities[i] = given.get<double>(begin + i) + buffer_.checks.rule(c).epsilon;
      }
      const auto tell = [&](auto& sampler) {
        sampler.on_insert_run(first, count, given ? priorities : nullptr);
      };
      std::visit(tell, buffer_.samplers[c]);
    }
  }

  Buffer& buffer_;
  const Steps& steps_;
  const size_t leaves_, count_;
  Part parts_[kMaxColumns];
};

}  // namespace ecore::replay

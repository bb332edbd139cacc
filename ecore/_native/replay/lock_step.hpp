// Writes runs of usual rows into a plain ring, with little work for each.
//
// A row is usual if it has no flag, and starts where its environment's stored episode left off.
// Such rows fill consecutive slots, so the samplers hear of a whole run at once. Any other row is
// left to write_row(), and either way the buffer ends up with the same bytes. Complexity: O(row
// bytes) a step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "replay/buffer.hpp"
#include "replay/short_values.hpp"

namespace ecore::replay {

// Tells the compiler that a condition seldom holds, so that a hot loop runs straight through.
ECORE_INLINE bool rarely(bool condition) { return __builtin_expect(condition, false); }

// These two store a usual row's observations. advance() tells whether the obs of row `i` is the
// `successor` of the step before. If so, it copies it to `row`, and puts next_obs in its place.
template <class ObsPieces>
struct OneLeaf {
  static constexpr bool kIsNarrow = ObsPieces::kAreFew;

  OneLeaf(const Columns& columns, const Steps& steps)
      : obs(steps.columns()[0]), next_obs(steps.columns()[1]), bytes(columns[0].stored_bytes) {}

  ECORE_INLINE bool advance(size_t i, uint8_t* row, uint8_t* successor) const {
    if (rarely(!ObsPieces::equal(obs.at(i), successor, bytes))) return false;
    ObsPieces::copy(row, obs.at(i), bytes);
    ObsPieces::copy(successor, next_obs.at(i), bytes);
    return true;
  }

  const Input obs, next_obs;
  const size_t bytes;
};

struct SeveralLeaves {
  static constexpr bool kIsNarrow = false;

  bool advance(size_t i, uint8_t* row, uint8_t* successor) const {
    const size_t leaves = steps.obs_leaves();
    const Input *const obs = steps.columns(), *const next_obs = obs + leaves;
    for (size_t c = 0; c < leaves; ++c) {
      const size_t offset = columns[c].offset, bytes = columns[c].stored_bytes;
      const auto follows = [&](auto pieces) {
        return pieces.equal(obs[c].at(i), successor + offset, bytes);
      };
      if (!with_pieces(bytes, follows)) return false;
    }
    for (size_t c = 0; c < leaves; ++c) {
      const size_t offset = columns[c].offset, bytes = columns[c].stored_bytes;
      with_pieces(bytes, [&](auto pieces) {
        pieces.copy(row + offset, obs[c].at(i), bytes);
        pieces.copy(successor + offset, next_obs[c].at(i), bytes);
      });
    }
    return true;
  }

  const Columns& columns;
  const Steps& steps;
};

class LockStep {
 public:
  // Whether the buffer has only rows of plain arrays, and nothing that must hear of each one.
  static bool suits(const Buffer& buffer, const Steps& steps) {
    return buffer.in_ring_order && !buffer.has_policies() && buffer.columns.are_all_plain() &&
           buffer.columns.plain_obs_bytes() > 0 && buffer.samplers_take_runs &&
           !steps[kFrameNumberInput];
  }

  LockStep(Buffer& buffer, const Steps& steps) : buffer_(buffer), steps_(steps) {}

  // Writes the usual rows from `begin` on, and returns the first row that it left.
  size_t write(size_t begin, size_t end, int64_t* handles) {
    StepTable& table = buffer_.table;
    while (begin < end) {
      const bool evicts = table.full();
      const Slot first = evicts ? buffer_.cursor : table.size();
      const size_t room = std::min<size_t>(kDrawBlock, table.capacity() - first);
      const size_t stop = next_flagged(begin, std::min(end, begin + room));
      if (stop == begin) break;
      if (!evicts) buffer_.reserve(stop - begin, 0);
      // In a ring, the slots from the cursor on share one generation.
      const uint32_t generation = evicts ? table[first].generation + 1 : table.first_generation;
      const Run run{begin, stop - begin, first, generation};
      const size_t count = evicts ? link<true>(run) : link<false>(run);
      if (count == 0) break;
      if (evicts) {
        buffer_.cursor = first + count == table.size() ? 0 : first + count;
      } else {
        table.resize(first + count);
      }
      table.next_serial += count;
      fill_other_columns(first, begin, count);
      std::iota(handles + begin, handles + begin + count, table.handle(first, generation));
      buffer_.largest_handle = std::max(buffer_.largest_handle, handles[begin + count - 1]);
      announce(first, begin, count);
      begin += count;
      if (count < room) break;
    }
    return begin;
  }

 private:
  static constexpr size_t kBytesAhead = 4096, kRowsAhead = 24, kCopiesAhead = 12;
  static constexpr size_t kPreviousAt = offsetof(Step, previous);

  // Rows without flags, and the slots that they will take if they are usual.
  struct Run {
    size_t begin, count;
    Slot first;
    uint32_t generation;
  };

  size_t next_flagged(size_t begin, size_t end) const {
    for (const InputName name :
         {kTerminatedInput, kTruncatedInput, kEpisodeEndInput, kFirstInput}) {
      const Input flags = steps_[name];
      if (!flags || (flags.stride == 0 && !flags.flag(0))) continue;
      size_t row = begin;
      while (flags.stride == 1 && row + 8 <= end && flags.get<uint64_t>(row) == 0) row += 8;
      while (row < end && !*flags.at(row)) ++row;
      end = row;
    }
    return end;
  }

  // Writes the headers and observations of rows until one is not usual, and returns how many.
  template <bool kEvicts>
  size_t link(const Run& run) {
    const Columns& columns = buffer_.columns;
    if (steps_.obs_leaves() > 1) return link_rows<kEvicts>(run, SeveralLeaves{columns, steps_});
    const size_t bytes = columns[0].stored_bytes;
#ifdef ECORE_X86
    if (bytes > 32 && bytes <= kMaxBytesInPieces && use_avx2()) return link_avx2<kEvicts>(run);
#endif
    return with_pieces(bytes, [&](auto pieces) __attribute__((noinline)) {
      return link_rows<kEvicts>(run, OneLeaf<decltype(pieces)>(columns, steps_));
    });
  }

#ifdef ECORE_X86
  template <bool kEvicts>
  ECORE_TARGET_AVX2 size_t link_avx2(const Run& run) {
    return link_rows<kEvicts>(run, OneLeaf<Pieces<32, kManyPieces>>(buffer_.columns, steps_));
  }
#endif

  template <bool kEvicts, class Leaves>
  ECORE_INLINE size_t link_rows(const Run run, const Leaves leaves) {
    // A store of bytes may change anything whose address is known, so the loop works on copies.
    StepTable& table = buffer_.table;
    const Input rewards = steps_[kRewardInput];
    const size_t stride = table.stride(), header = buffer_.columns.header(), width = steps_.width;
    const int64_t* const env_ids = steps_.env_ids.empty() ? nullptr : steps_.env_ids.data();
    Stream* const streams = buffer_.streams.data();
    uint8_t* const headers = table.data() + header;
    const auto step_at = [=](size_t slot) -> Step& {
      return *reinterpret_cast<Step*>(headers + slot * stride);
    };
    const Successors::Copies copies = buffer_.successors.copies();
    const int64_t serial_of_slot_0 = table.next_serial - run.first;
    const size_t last_slot = table.size() - 1;
    const size_t fetched_of_copy = std::min(copies.stride, kMaxBytesInPieces);

    size_t slot = run.first;
    for (size_t lane = steps_.lane(run.begin); slot < run.first + run.count; ++slot, ++lane) {
      if (rarely(lane == width)) lane = 0;
      const size_t i = slot - run.first + run.begin, env = rarely(env_ids) ? env_ids[lane] : lane;
      Stream& stream = streams[env];
      if (rarely(stream.open != 1 || stream.next_row != kTransition)) break;
      if (rarely(stream.frame_number >= 0 || stream.last == kNoSlot)) break;
      // All is read first. These rows often lie a multiple of 4,096 bytes apart, and a load from
      // one would then wait for a store to another.
      const Slot before = stream.last;
      Step &step = step_at(slot), &step_before = step_at(before);
      const uint32_t copy = Successors::number(step_before), flags_before = step_before.flags;
      const Slot after_evicted = kEvicts ? step.next : 0;
      const bool evicted_has_copy = kEvicts && Successors::number(step) != 0;
      // A ring's oldest step has none before it. One that ends its stream takes the long way.
      if (rarely(after_evicted == kNoSlot)) break;
      uint8_t* const row = reinterpret_cast<uint8_t*>(&step) - header;
      if (!Leaves::kIsNarrow) {
        for (size_t at = 0; at < std::min(stride, kBytesAhead); at += kCacheLine) {
          prefetch(row + kBytesAhead + at);
        }
        if (kEvicts) prefetch(headers + (after_evicted + kRowsAhead) * stride + kPreviousAt);
        // As episodes end, the copies come to lie in no order that the hardware could follow. The
        // steps after `before` are mostly those of the next rows, so their copies are asked for.
        prefetch(headers + (before + kRowsAhead) * stride + sizeof(Step));
        Step& soon = step_at(std::min<size_t>(before + kCopiesAhead, last_slot));
        const uint8_t* const soon_copy = copies[std::max(Successors::number(soon), 1u)];
        for (size_t at = 0; at < fetched_of_copy; at += kCacheLine) prefetch(soon_copy + at);
      }
      if (!leaves.advance(i, row, copies[copy])) break;

      if (rarely(evicted_has_copy)) buffer_.successors.release(row);
      if (kEvicts) step_at(after_evicted).previous = kNoSlot;
      step_before.next = stream.last = slot;
      set_pair(&step_before.flags, flags_before | kContinues, /*copy*/ 0);
      step.serial = serial_of_slot_0 + slot;
      set_pair(&step.generation, run.generation, /*stream*/ env);
      set_pair(&step.previous, before, /*next*/ kNoSlot);
      set_pair(&step.reward, rewards.get<uint32_t>(i), /*flags*/ 0);
      Successors::number(step) = copy;
    }
    return slot - run.first;
  }

  // Narrow rows are bound by their number of stores, so neighbouring members share one.
  static void set_pair(void* member, uint32_t value, uint32_t next_value) {
    static_assert(offsetof(Step, stream) == offsetof(Step, generation) + 4 &&
                  offsetof(Step, next) == kPreviousAt + 4 &&
                  offsetof(Step, flags) == offsetof(Step, reward) + 4 &&
                  offsetof(Step, flags) == sizeof(Step) - 4);
    const uint64_t both = value | uint64_t{next_value} << 32;
    std::memcpy(member, &both, sizeof both);
  }

  // Columns that are not given become zeros.
  void fill_other_columns(Slot first, size_t begin, size_t count) {
    const size_t stride = buffer_.table.stride();
    for (size_t c = 2 * steps_.obs_leaves(); c < buffer_.columns.size(); ++c) {
      const Input input = steps_.columns()[c] ? steps_.columns()[c] : Input{buffer_.zero_row()};
      const size_t bytes = buffer_.columns[c].stored_bytes;
      uint8_t* const to = buffer_.table.row(first) + buffer_.columns[c].offset;
      with_pieces(bytes, [=](auto pieces) {
#pragma GCC unroll 4
        for (size_t i = 0; i < count; ++i) pieces.copy(to + i * stride, input.at(begin + i), bytes);
      });
    }
  }

  void announce(Slot first, size_t begin, size_t count) {
    StepTable& table = buffer_.table;
    for (Slot slot = first; table.changed.is_watched() && slot < first + count; ++slot) {
      table.changed.mark(slot);
      table.changed.mark(table[slot].previous);  // A mark of kNoSlot does nothing.
    }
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
};

}  // namespace ecore::replay

// Copies n-step windows and sequences out of the table.
//
// Both follow the links from their first step, so they are right under any order of insertion
// and eviction. A block of them advances one step at a time, so that its cache misses overlap.
// Complexity: O(steps followed + bytes copied).
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "replay/buffer.hpp"
#include "replay/row_fetcher.hpp"

namespace ecore::replay {

// The arrays of a batch. Column c comes at kColumnsOutput + c.
enum Output {
  kRewardOutput,       // float32
  kTerminatedOutput,   // bool
  kTruncatedOutput,    // bool
  kFirstOutput,        // bool
  kPinnedOutput,       // bool
  kValidOutput,        // bool
  kRelabeledOutput,    // bool; false here, as hindsight comes later
  kStepsOutput,        // int32
  kEnvIdOutput,        // int32
  kDiscountOutput,     // float32
  kWeightOutput,       // float32
  kHandleOutput,       // int64
  kStepHandleOutput,   // int64
  kPriorityOutput,     // float64
  kStepRewardsOutput,  // float32, n_step of them for each window
  kColumnsOutput,
};

// Where each goes. Null skips it.
struct Outputs {
  uint8_t* const* arrays = nullptr;

  // Sets the `count` entries from `first` on to value(0), value(1)...
  template <class T, class Value>
  void fill(Output output, size_t first, size_t count, Value&& value) const {
    if (!arrays[output]) return;
    T* __restrict out = reinterpret_cast<T*>(arrays[output]) + first;
    for (size_t i = 0; i < count; ++i) out[i] = value(i);
  }
};

// What to read from each chosen step: a window if `length` is 0, and else a sequence.
struct ReadOptions {
  size_t channel = 0;  // Whose priorities to report.
  size_t n_step = 1;
  double gamma = 1;
  size_t length = 0;
  size_t burn_in = 0;
  bool cross_episodes = false;
};

inline constexpr size_t kBlock = Columns::kBlock;

inline void copy_flags(const Columns& columns, const uint8_t* const* rows, size_t count, Flag flag,
                       Output output, const Outputs& out, size_t first) {
  out.fill<bool>(output, first, count, [&](size_t i) { return columns.step(rows[i]).is(flag); });
}

// What windows and sequences share: all that comes from their first and last rows.
inline void copy_ends(const Buffer& buffer, const uint8_t* const* starts,
                      const uint8_t* const* ends, const uint8_t* const* successors, size_t count,
                      const Outputs& out, size_t first) {
  const Columns& columns = buffer.columns;
  copy_flags(columns, ends, count, kTerminated, kTerminatedOutput, out, first);
  copy_flags(columns, ends, count, kTruncated, kTruncatedOutput, out, first);
  copy_flags(columns, starts, count, kFirst, kFirstOutput, out, first);
  copy_flags(columns, starts, count, kPinned, kPinnedOutput, out, first);
  out.fill<int32_t>(kEnvIdOutput, first, count, [&](size_t i) {
    return columns.step(starts[i]).stream % buffer.options.num_envs;
  });
  columns.copy_out(starts, ends, successors, count, out.arrays + kColumnsOutput, first);
}

// Copies single steps, with their own rewards.
inline void copy_steps(const Buffer& buffer, const uint8_t* const* all,
                       const uint8_t* const* successors, size_t count, const Outputs& out,
                       size_t first) {
  for (size_t done = 0; done < count; done += kBlock) {
    const uint8_t* const* rows = all + done;
    const size_t block = std::min(kBlock, count - done);
    out.fill<float>(kRewardOutput, first + done, block,
                    [&](size_t i) { return buffer.columns.step(rows[i]).reward; });
    copy_ends(buffer, rows, rows, successors + done, block, out, first + done);
  }
}

// A block of n-step windows, as they are extended.
class Windows {
 public:
  Windows(const Buffer& buffer, const ReadOptions& reading, const int64_t* slots, size_t count)
      : buffer_(buffer), reading_(reading), count_(count) {
    for (size_t i = 0; i < count; ++i) starts_[i] = ends_[i] = buffer.table.row(slots[i]);
    const Columns& columns = buffer.columns;
    RowFetcher fetch(buffer.table, 0, bytes_needed(1));
    // In a ring, a stream's next step usually lies one row of each environment further on.
    // Fetching that guess now spares a wait at each link.
    const size_t hop = buffer.table.stride() * (buffer.waiting ? 1 : buffer.options.num_envs);
    const size_t guesses = buffer.eviction ? 0 : std::min(reading.n_step - 1, kMaxGuesses);
    for (size_t k = 1; k <= guesses; ++k) {
      fetch.add(k * hop + columns.header(), k * hop + bytes_needed(k + 1));
    }
    if (!buffer.eviction && guesses + 1 == reading.n_step && columns.plain_obs_bytes() > 0) {
      fetch.add(reading.n_step * hop, reading.n_step * hop + columns.plain_obs_bytes());
    }
    fetch(starts_, count);
  }

  // `step_rewards` is null, or has room for n_step zeros for each window.
  void extend(float* step_rewards) {
    const Columns& columns = buffer_.columns;
    const size_t n = reading_.n_step;
    const double gamma = reading_.gamma;
    std::fill_n(rewards_, count_, 0.0);
    std::fill_n(discounts_, count_, 1.0);
    // The windows that are still growing, and the row that each takes next.
    uint32_t growing[kBlock];
    const uint8_t* rows[kBlock];
    std::iota(growing, growing + count_, 0);
    std::copy_n(starts_, count_, rows);
    for (size_t taken = 1, active = count_; active > 0; ++taken) {
      const size_t were_active = std::exchange(active, 0);
      for (size_t j = 0; j < were_active; ++j) {
        const size_t i = growing[j];
        const Step& step = columns.step(ends_[i] = rows[j]);
        if (step_rewards) step_rewards[i * n + taken - 1] = step.reward;
        rewards_[i] += discounts_[i] * step.reward;
        discounts_[i] *= step.is(kTerminated) ? 0 : buffer_.discount(rows[j], gamma);
        steps_[i] = taken;
        if (taken == n || !step.is(kContinues)) continue;
        rows[active] = buffer_.table.row(step.next);
        growing[active++] = i;
      }
      RowFetcher(buffer_.table, columns.header(), bytes_needed(taken + 1))(rows, active);
    }
  }

  void copy(const Outputs& out, size_t first) const {
    out.fill<float>(kRewardOutput, first, count_, [&](size_t i) { return rewards_[i]; });
    for (size_t i = 0; reading_.n_step > 1 && i < count_; ++i) {
      if (std::isinf(static_cast<float>(rewards_[i]))) buffer_.overflowed = true;
    }
    out.fill<float>(kDiscountOutput, first, count_, [&](size_t i) { return discounts_[i]; });
    out.fill<int32_t>(kStepsOutput, first, count_, [&](size_t i) { return steps_[i]; });
    out.fill<bool>(kRelabeledOutput, first, count_, [](size_t) { return false; });
    const uint8_t* successors[kBlock];
    for (size_t i = 0; i < count_; ++i) successors[i] = buffer_.successors.of(ends_[i]);
    if (buffer_.eviction || reading_.n_step > kMaxGuesses + 1) {
      for (size_t i = 0; i < count_; ++i) prefetch(successors[i]);
    }
    copy_ends(buffer_, starts_, ends_, successors, count_, out, first);
  }

 private:
  static constexpr size_t kMaxGuesses = 4;

  // How far into its row a window reads its k-th step, counting from 1.
  size_t bytes_needed(size_t k) const {
    const Columns& columns = buffer_.columns;
    return k == reading_.n_step ? columns.used() : columns.header() + sizeof(Step);
  }

  const Buffer& buffer_;
  const ReadOptions& reading_;
  size_t count_;
  const uint8_t* starts_[kBlock];
  const uint8_t* ends_[kBlock];
  double rewards_[kBlock];
  double discounts_[kBlock];
  int32_t steps_[kBlock];
};

inline void read_windows(const Buffer& buffer, const ReadOptions& reading, const int64_t* slots,
                         size_t count, const Outputs& out, size_t first) {
  auto* step_rewards = reinterpret_cast<float*>(out.arrays[kStepRewardsOutput]);
  if (step_rewards) {
    step_rewards += first * reading.n_step;
    std::fill_n(step_rewards, count * reading.n_step, 0.0f);
  }
  Windows windows(buffer, reading, slots, count);
  windows.extend(step_rewards);
  windows.copy(out, first);
}

// The most steps, up to `limit`, in a window from any of these slots. It is at least 1.
inline size_t longest_window(const Buffer& buffer, const int64_t* slots, size_t count,
                             size_t limit) {
  size_t longest = 1;
  for (size_t i = 0; i < count && longest < limit; ++i) {
    size_t length = 1;
    for (Slot slot = slots[i]; length < limit && buffer.table[slot].is(kContinues); ++length) {
      slot = buffer.table[slot].next;
    }
    longest = std::max(longest, length);
  }
  return longest;
}

// The slots of `count` sequences, one after another, with kNoSlot for padding.
inline std::vector<Slot> follow_sequences(const Buffer& buffer, const ReadOptions& reading,
                                          const int64_t* starts, size_t count) {
  const StepTable& table = buffer.table;
  const size_t span = reading.burn_in + reading.length;
  std::vector<Slot> slots(count * span, kNoSlot);
  const auto visit = [&](size_t position, Slot slot) {
    slots[position] = slot;
    if (slot != kNoSlot) prefetch(&table[slot]);
  };
  for (size_t i = 0; i < count; ++i) visit(i * span + reading.burn_in, starts[i]);
  for (size_t t = reading.burn_in + 1; t < span; ++t) {
    for (size_t at = t; at < slots.size(); at += span) {
      if (slots[at - 1] == kNoSlot) continue;
      const Step& step = table[slots[at - 1]];
      if (reading.cross_episodes || step.is(kContinues)) visit(at, step.next);
    }
  }
  for (size_t t = reading.burn_in; t-- > 0;) {
    for (size_t at = t; at < slots.size(); at += span) {
      if (slots[at + 1] == kNoSlot) continue;
      const Step& step = table[slots[at + 1]];
      if (reading.cross_episodes || !step.is(kFirst)) visit(at, step.previous);
    }
  }
  return slots;
}

inline void read_sequences(const Buffer& buffer, const ReadOptions& reading, const int64_t* starts,
                           size_t count, const Outputs& out, size_t first) {
  const std::vector<Slot> all = follow_sequences(buffer, reading, starts, count);
  first *= reading.burn_in + reading.length;
  const uint8_t *rows[kBlock], *successors[kBlock];
  for (size_t done = 0; done < all.size(); done += kBlock) {
    const Slot* slots = &all[done];
    const size_t block = std::min(kBlock, all.size() - done);
    for (size_t i = 0; i < block; ++i) {
      rows[i] = slots[i] == kNoSlot ? buffer.zero_row() : buffer.table.row(slots[i]);
    }
    RowFetcher(buffer.table, 0, buffer.columns.used())(rows, block);
    for (size_t i = 0; i < block; ++i) {
      successors[i] = slots[i] == kNoSlot ? rows[i] : buffer.successors.of(rows[i]);
    }
    out.fill<bool>(kValidOutput, first + done, block,
                   [&](size_t i) { return slots[i] != kNoSlot; });
    out.fill<int64_t>(kStepHandleOutput, first + done, block, [&](size_t i) {
      return slots[i] == kNoSlot ? kNoHandle : buffer.table.handle(slots[i]);
    });
    copy_steps(buffer, rows, successors, block, out, first + done);
  }
}

// Fills positions [begin, end) of every output but the weights, from those of `slots`.
inline void read_part(const Buffer& buffer, const ReadOptions& reading, const int64_t* slots,
                      size_t begin, size_t end, const Outputs& out) {
  const auto copy_priorities = [&](const auto& sampler) {
    out.fill<double>(kPriorityOutput, begin, end - begin,
                     [&](size_t i) { return sampler.priority(slots[begin + i]); });
  };
  std::visit(copy_priorities, buffer.samplers[reading.channel]);
  for (; begin < end; begin += kBlock) {
    const size_t count = std::min(kBlock, end - begin);
    const int64_t* block = slots + begin;
    (reading.length == 0 ? read_windows : read_sequences)(buffer, reading, block, count, out,
                                                          begin);
    out.fill<int64_t>(kHandleOutput, begin, count,
                      [&](size_t i) { return buffer.table.handle(block[i]); });
  }
}

// The same, shared between threads if it is large. `item_bytes` is the work of one position.
inline void read(const Buffer& buffer, const ReadOptions& reading, const int64_t* slots,
                 size_t begin, size_t end, size_t item_bytes, const Outputs& out) {
  // Copying less than this takes about as long as waking a thread.
  constexpr size_t kMinPartBytes = 1 << 20;
  const size_t count = end - begin;
  // Several parts for each thread let one that starts late or runs slowly take fewer.
  const size_t parts = std::min({count, count * item_bytes / kMinPartBytes, 4 * num_threads()});
  if (parts < 4 || num_threads() == 1) return read_part(buffer, reading, slots, begin, end, out);
  parallel_for(parts, [&](size_t part) {
    read_part(buffer, reading, slots, begin + count * part / parts,
              begin + count * (part + 1) / parts, out);
  });
}

}  // namespace ecore::replay

// Copies n-step windows out of the table.
//
// They follow the links from their first step, so they are right under any order of insertion and
// eviction. A block of them advances one step at a time, so that its cache misses overlap.
// Complexity: O(steps followed + bytes copied).
#pragma once

#include <algorithm>
#include <vector>

#include "replay/outputs.hpp"
#include "replay/row_fetcher.hpp"

namespace ecore::replay {

// A block of n-step windows, as they are extended.
class Windows {
 public:
  Windows(const Buffer& buffer, const ReadOptions& reading, const int64_t* slots, size_t count,
          size_t first)
      : buffer_(buffer), reading_(reading), count_(count), first_(first) {
    for (size_t i = 0; i < count; ++i) starts_[i] = buffer.table.row(slots[i]);
    const Columns& columns = buffer.columns;
    RowFetcher fetch(buffer.table, 0, bytes_needed(1));
    // Fetching the rows where the next steps usually lie spares a wait at each link.
    const size_t hop = usual_hop(buffer);
    guesses_ = buffer.eviction ? 0 : std::min(reading.n_step - 1, kMaxGuesses);
    for (size_t k = 1; k <= guesses_; ++k) {
      fetch.add(k * hop + columns.header(), k * hop + bytes_needed(k + 1));
    }
    if (!buffer.eviction && guesses_ + 1 == reading.n_step && columns.plain_obs_bytes() > 0) {
      fetch.add(reading.n_step * hop, reading.n_step * hop + columns.plain_obs_bytes());
    }
    fetch(starts_, count);
  }

  // `step_rewards` is null, or has room for n_step zeros for each window.
  void extend(float* step_rewards) {
    const Columns& columns = buffer_.columns;
    const size_t n = reading_.n_step;
    const double gamma = reading_.gamma;
    const int64_t* lengths = reading_.window_lengths;
    const bool has_durations = buffer_.options.duration_column != kNoColumn;
    const uint8_t* table = buffer_.table.row(0);
    const size_t stride = buffer_.table.stride();
    // The windows that are still growing, and the row that each takes next.
    uint32_t growing[kBlock];
    const uint8_t* rows[kBlock];
    size_t active = 0;
    const auto take = [&](size_t i, const uint8_t* row, size_t taken, double sum, double discount) {
      const Step& step = columns.step(ends_[i] = row);
      if (step_rewards) step_rewards[i * n + taken - 1] = step.reward;
      rewards_[i] = sum + discount * step.reward;
      const double factor = has_durations ? buffer_.discount(row, gamma) : gamma;
      discounts_[i] = step.is(kTerminated) ? 0 : discount * factor;
      steps_[i] = taken;
      if (taken == n || !step.is(kContinues)) return;
      if (lengths && taken == static_cast<size_t>(lengths[first_ + i])) return;
      rows[active] = table + step.next * stride;
      growing[active++] = i;
    };
    for (size_t i = 0; i < count_; ++i) take(i, starts_[i], 1, 0, 1);
    for (size_t taken = 2; active > 0; ++taken) {
      // The first rounds were fetched by guess, and fetching rows that are here already is not
      // free.
      if (taken > guesses_ + 1) {
        RowFetcher(buffer_.table, columns.header(), bytes_needed(taken))(rows, active);
      }
      const size_t were_active = std::exchange(active, 0);
      for (size_t j = 0; j < were_active; ++j) {
        const size_t i = growing[j];
        take(i, rows[j], taken, rewards_[i], discounts_[i]);
      }
    }
  }

  void copy(const Outputs& out) const {
    const size_t first = first_;
    out.fill<float>(kRewardOutput, first, count_, [&](size_t i) { return rewards_[i]; });
    for (size_t i = 0; reading_.n_step > 1 && i < count_; ++i) {
      if (std::isinf(static_cast<float>(rewards_[i]))) buffer_.overflowed = true;
    }
    out.fill<float>(kDiscountOutput, first, count_, [&](size_t i) { return discounts_[i]; });
    out.fill<int32_t>(kStepsOutput, first, count_, [&](size_t i) { return steps_[i]; });
    out.fill<bool>(kRelabeledOutput, first, count_, [](size_t) { return false; });
    const uint8_t* successors[kBlock];
    buffer_.successors.of_each(ends_, count_, successors);
    if (buffer_.eviction || reading_.n_step > kMaxGuesses + 1) {
      for (size_t i = 0; i < count_; ++i) prefetch(successors[i]);
    }
    copy_ends(buffer_, starts_, ends_, successors, count_, out, first);
  }

  // Sums vector rewards, after copy(). Both arrays start at this block, and either may be null.
  void sum_reward_vectors(float* sums, float* step_rewards) const {
    const size_t size = buffer_.options.reward_size();
    const Column& column = buffer_.columns[buffer_.options.reward_column];
    std::vector<double> sum(size);
    for (size_t i = 0; i < count_; ++i) {
      std::fill(sum.begin(), sum.end(), 0.0);
      const uint8_t* row = starts_[i];
      double discount = 1;
      for (int32_t t = 0; t < steps_[i]; ++t) {
        if (t > 0) row = buffer_.table.row(buffer_.columns.step(row).next);
        for (size_t k = 0; k < size; ++k) sum[k] += discount * column.get<float>(row, k);
        discount *= buffer_.discount(row, reading_.gamma);
        if (!step_rewards) continue;
        std::memcpy(step_rewards + (i * reading_.n_step + t) * size, row + column.offset,
                    column.value_bytes);
      }
      for (size_t k = 0; sums && k < size; ++k) {
        if (std::isinf(sums[i * size + k] = sum[k])) buffer_.overflowed = true;
      }
    }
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
  size_t guesses_;
  size_t first_;  // The block's first position in the batch.
  const uint8_t* starts_[kBlock];
  const uint8_t* ends_[kBlock];
  double rewards_[kBlock];
  double discounts_[kBlock];
  int32_t steps_[kBlock];
};

inline void read_windows(const Buffer& buffer, const ReadOptions& reading, const int64_t* slots,
                         size_t count, const Outputs& out, size_t first) {
  const size_t vector_size = buffer.options.reward_size(), size = std::max<size_t>(vector_size, 1);
  auto* step_rewards = reinterpret_cast<float*>(out.arrays[kStepRewardsOutput]);
  if (step_rewards) {
    step_rewards += first * reading.n_step * size;
    std::fill_n(step_rewards, count * reading.n_step * size, 0.0f);
  }
  Windows windows(buffer, reading, slots, count, first);
  windows.extend(vector_size == 0 ? step_rewards : nullptr);
  windows.copy(out);
  if (vector_size == 0 || (reading.n_step == 1 && !step_rewards)) return;
  auto* sums = reinterpret_cast<float*>(out.arrays[kColumnsOutput + buffer.options.reward_column]);
  windows.sum_reward_vectors(sums ? sums + first * size : nullptr, step_rewards);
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

}  // namespace ecore::replay

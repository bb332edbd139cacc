// The arrays of a batch, and the copying that windows and sequences share.
//
// Complexity: O(bytes copied).
#pragma once

#include <algorithm>

#include "replay/buffer.hpp"

namespace ecore::replay {

// The arrays of a batch. Column c comes at kColumnsOutput + c, and the leaves of all_obs after
// those.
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

// What to read from each chosen step: a sequence if that has a length, and else a window.
struct ReadOptions {
  size_t channel = 0;  // Whose priorities to report.
  size_t n_step = 1;
  double gamma = 1;
  const int64_t* window_lengths = nullptr;  // One for each position, of at most n_step, or null.
  SequenceShape sequence;
  bool pad_with_edge = false;
};

inline constexpr size_t kBlock = Columns::kBlock;

inline void copy_flags(const Columns& columns, const uint8_t* const* rows, size_t count, Flag flag,
                       Output output, const Outputs& out, size_t first) {
  out.fill<bool>(output, first, count, [&](size_t i) { return columns.step(rows[i]).is(flag); });
}

// In a ring, a stream's next step usually lies this many bytes on: a row for each environment.
inline size_t usual_hop(const Buffer& buffer) {
  return buffer.table.stride() * (buffer.waiting ? 1 : buffer.options.num_envs);
}

// The flags and the environment of some windows or sequences.
inline void copy_end_marks(const Buffer& buffer, const uint8_t* const* starts,
                           const uint8_t* const* ends, size_t count, const Outputs& out,
                           size_t first) {
  const Columns& columns = buffer.columns;
  copy_flags(columns, ends, count, kTerminated, kTerminatedOutput, out, first);
  copy_flags(columns, ends, count, kTruncated, kTruncatedOutput, out, first);
  copy_flags(columns, starts, count, kFirst, kFirstOutput, out, first);
  copy_flags(columns, starts, count, kPinned, kPinnedOutput, out, first);
  out.fill<int32_t>(kEnvIdOutput, first, count, [&](size_t i) {
    return columns.step(starts[i]).stream % buffer.options.num_envs;
  });
}

// What windows and sequences share: all that comes from their first and last rows.
inline void copy_ends(const Buffer& buffer, const uint8_t* const* starts,
                      const uint8_t* const* ends, const uint8_t* const* successors, size_t count,
                      const Outputs& out, size_t first) {
  copy_end_marks(buffer, starts, ends, count, out, first);
  buffer.columns.copy_out(starts, ends, successors, count, out.arrays + kColumnsOutput, first);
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

}  // namespace ecore::replay

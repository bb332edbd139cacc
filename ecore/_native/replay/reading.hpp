// Reads a batch of windows or sequences, in blocks, and on several threads if it is large.
//
// It changes nothing, so the parts of one batch can be read side by side.
#pragma once

#include <algorithm>

#include "replay/handles.hpp"
#include "replay/sequences.hpp"
#include "replay/single_steps.hpp"
#include "replay/windows.hpp"

namespace ecore::replay {

// Fills positions [begin, end) of every output but the weights, from those of `slots`.
inline void read_part(const Buffer& buffer, const ReadOptions& reading, const int64_t* slots,
                      size_t begin, size_t end, const Outputs& out) {
  const auto copy_priorities = [&](const auto& sampler) {
    out.fill<double>(kPriorityOutput, begin, end - begin,
                     [&](size_t i) { return sampler.priority(slots[begin + i]); });
  };
  std::visit(copy_priorities, buffer.samplers[reading.channel]);
  const Handles handles(buffer);
  if (reading.sequence.length == 0 && reading.n_step == 1 && !out.arrays[kStepRewardsOutput]) {
    SingleSteps(buffer, out).read(slots, begin, end, reading.gamma);
  } else {
    const auto read_block = reading.sequence.length == 0 ? read_windows : read_sequences;
    for (size_t at = begin; at < end; at += kBlock) {
      read_block(buffer, reading, slots + at, std::min(kBlock, end - at), out, at);
    }
  }
  out.fill<int64_t>(kHandleOutput, begin, end - begin,
                    [&](size_t i) { return handles.at(slots[begin + i]); });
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

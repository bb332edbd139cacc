// Copies one-step windows out of the table, and reads only the parts of a row that are wanted.
//
// It copies a small group of rows while the next is on its way, which hides their cache misses.
// CPUs whose widest vectors are AVX2's, such as Zen 3, are slower at that for rows of several
// lines. They load a whole block of such rows first, and then copy it.
// Complexity: O(bytes copied).
#pragma once

#include <algorithm>

#include "replay/outputs.hpp"
#include "replay/row_fetcher.hpp"

namespace ecore::replay {

class SingleSteps {
 public:
  SingleSteps(const Buffer& buffer, const Outputs& out) : buffer_(buffer), out_(out) {
    const Columns& columns = buffer.columns;
    const auto want = [&](size_t offset, size_t bytes) {
      begin_ = std::min(begin_, offset), end_ = std::max(end_, offset + bytes);
    };
    for (size_t c = 0; c < columns.size(); ++c) {
      if (!out.arrays[kColumnsOutput + c]) continue;
      wants_successors_ |= columns.is_next_obs(c);
      if (!columns.in_successor(c)) want(columns[c].offset, columns[c].stored_bytes);
    }
    const auto is_given = [&](Output output) { return out.arrays[output] != nullptr; };
    const auto of_header = {kRewardOutput, kTerminatedOutput, kTruncatedOutput, kFirstOutput,
                            kPinnedOutput, kEnvIdOutput,      kDiscountOutput};
    if (wants_successors_ || std::any_of(of_header.begin(), of_header.end(), is_given)) {
      want(columns.header(), columns.used() - columns.header());
    }
  }

  // Fills the positions in [begin, end) as read_windows() would, but for the step rewards.
  void read(const int64_t* slots, size_t begin, size_t end, double gamma) const {
    const StepTable& table = buffer_.table;
    const Columns& columns = buffer_.columns;
    RowFetcher fetch(table, begin_, end_);
    if (wants_successors_ && !buffer_.eviction) {
      fetch.add(usual_hop(buffer_), usual_hop(buffer_) + columns.plain_obs_bytes());
    }
    const bool prefetches = simd_level() != Simd::avx2 || fetch.lines() <= 2;
    size_t group = kBlock;
    if (prefetches && columns.are_all_plain()) {
      while (group * fetch.lines() > kLinesOnTheWay) group /= 2;
    }
    for (size_t asked = begin; begin < end; begin += kBlock) {
      const size_t count = std::min(kBlock, end - begin);
      const uint8_t *rows[kBlock], *successors[kBlock];
      for (size_t i = 0; i < count; ++i) rows[i] = table.row(slots[begin + i]);
      if (!prefetches) fetch(rows, count);
      for (size_t i = 0; i < count; i += group) {
        const size_t size = std::min(group, count - i);
        for (; prefetches && asked < std::min(end, begin + i + 2 * group); ++asked) {
          fetch.start(table.row(slots[asked]));
        }
        if (wants_successors_) buffer_.successors.of_each(rows + i, size, successors);
        for (size_t k = 0; wants_successors_ && buffer_.eviction && k < size; ++k) {
          prefetch(successors[k]);
        }
        columns.copy_out(rows + i, rows + i, successors, size, out_.arrays + kColumnsOutput,
                         begin + i);
      }
      copy_headers(rows, count, begin, gamma);
    }
  }

 private:
  static constexpr size_t kLinesOnTheWay = 128;

  void copy_headers(const uint8_t* const* rows, size_t count, size_t first, double gamma) const {
    const auto step = [&](size_t i) -> const Step& { return buffer_.table.step(rows[i]); };
    out_.fill<float>(kRewardOutput, first, count, [&](size_t i) { return step(i).reward; });
    out_.fill<float>(kDiscountOutput, first, count, [&](size_t i) {
      return step(i).is(kTerminated) ? 0 : buffer_.discount(rows[i], gamma);
    });
    out_.fill<int32_t>(kStepsOutput, first, count, [](size_t) { return 1; });
    out_.fill<bool>(kRelabeledOutput, first, count, [](size_t) { return false; });
    copy_end_marks(buffer_, rows, rows, count, out_, first);
  }

  const Buffer& buffer_;
  const Outputs& out_;
  size_t begin_ = SIZE_MAX, end_ = 0;  // The bytes of a row that are read.
  bool wants_successors_ = false;
};

}  // namespace ecore::replay

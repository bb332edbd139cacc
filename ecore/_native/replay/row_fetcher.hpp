// Brings chosen parts of many rows into the cache, in one tight loop whose misses overlap.
//
// Layout: one offset from a row's start for each cache line to fetch. Offsets may reach into the
// rows that follow, and are skipped where that would pass the table's end.
// It only ever affects speed, so parts beyond its few offsets are left to the hardware.
#pragma once

#include <algorithm>
#include <iterator>

#include "replay/step_table.hpp"

namespace ecore::replay {

class RowFetcher {
 public:
  // Fetches bytes [begin, end) of each row.
  RowFetcher(const StepTable& table, size_t begin, size_t end) : table_(table) {
    add(begin, end);
    own_ = size_;
  }

  // Also fetches bytes that lie this far on from each row's start. Add them in rising order.
  void add(size_t begin, size_t end) {
    if (begin >= end) return;
    const size_t last = std::min(end, begin + kLinesOfOnePart * kCacheLine) - 1;
    // Rows of whole lines start on one. In others, a part may spill into one line more.
    const bool aligned = table_.stride() % kCacheLine == 0;
    for (size_t at = aligned ? begin - begin % kCacheLine : begin; at <= last; at += kCacheLine) {
      push(at);
    }
    if (!aligned) push(last);
  }

  void operator()(const uint8_t* const* rows, size_t count) const {
    const uintptr_t end = reinterpret_cast<uintptr_t>(table_.end());
    for (size_t i = 0; i < count; ++i) {
      const bool inside = reinterpret_cast<uintptr_t>(rows[i]) + offsets_[size_ - 1] < end;
      for (size_t k = 0; k < (inside ? size_ : own_); ++k) load_line(rows[i] + offsets_[k]);
    }
  }

  size_t lines() const { return size_; }

  // Asks for one row, and does not wait. Such a request may name any address.
  void start(const uint8_t* row) const {
    for (size_t k = 0; k < size_; ++k) prefetch(row + offsets_[k]);
  }

 private:
  static constexpr size_t kLinesOfOnePart = 6;

  void push(size_t offset) {
    if (size_ < std::size(offsets_)) offsets_[size_++] = offset;
  }

  const StepTable& table_;
  size_t offsets_[16];
  size_t size_ = 0;
  size_t own_ = 0;  // How many lie within the row itself.
};

}  // namespace ecore::replay

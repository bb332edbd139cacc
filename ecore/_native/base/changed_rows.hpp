// Notes which rows of a table have changed since a checkpoint last asked.
//
// Layout: one bit for each row that the table had then. Rows beyond those count as changed, so a
// table that has no checkpoint has no bits, and a mark costs it one comparison.
// Complexity: O(1) a mark.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ecore {

class ChangedRows {
 public:
  // If not, marks do nothing, and a loop of them can be left out.
  bool is_watched() const noexcept { return known_ > 0; }

  void mark(size_t row) noexcept {
    if (row < known_) words_[row / 64] |= uint64_t{1} << row % 64;
  }

  void mark_all() noexcept {
    known_ = 0;
    words_.clear();
  }

  // Writes a bit for each of the table's rows into (rows + 63) / 64 words, and starts afresh.
  // Bits past the last row mean nothing. If it throws std::bad_alloc, nothing has changed.
  void take(size_t rows, uint64_t* out) {
    std::vector<uint64_t> fresh((rows + 63) / 64);
    std::fill_n(out, fresh.size(), ~uint64_t{0});
    std::copy_n(words_.begin(), std::min(words_.size(), fresh.size()), out);
    if (known_ < rows) out[known_ / 64] |= ~uint64_t{0} << known_ % 64;
    words_.swap(fresh);
    known_ = rows;
  }

 private:
  size_t known_ = 0;
  std::vector<uint64_t> words_;
};

}  // namespace ecore

// A pool of equal pieces of memory, from which leaves take their chunks or their sheets.
//
// Invariant: a piece never moves. Complexity: O(1) a piece. Freed pieces are reused, newest first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/paged_array.hpp"

namespace ecore::knn::kdtree {

template <class T>
size_t bytes_of(const std::vector<T>& values) {
  return values.capacity() * sizeof(T);
}

class Pieces {
 public:
  Pieces(size_t piece_bytes, size_t most) : piece_bytes_(piece_bytes), bytes_(most * piece_bytes) {}

  size_t nbytes() const { return bytes_.nbytes() + bytes_of(free_); }

  uint8_t* take() {
    if (free_.empty()) {
      bytes_.grow(bytes_.size() + piece_bytes_);
      return bytes_.end() - piece_bytes_;
    }
    uint8_t* piece = free_.back();
    free_.pop_back();
    return piece;
  }

  // Says that this many pieces are coming. Taken one by one, the first few huge pages' worth would
  // be written to small pages, and then copied.
  void expect(size_t count) {
    const size_t end = std::min(count * piece_bytes_, 4 * kHugePage);
    for (size_t bytes = kHugePage; bytes <= end; bytes += kHugePage) bytes_.reserve(bytes);
  }

  // Commits the memory of the next few pieces, and returns whether that needed any. A pool that is
  // too small for huge pages is left as it is.
  bool grow_ahead() {
    if (bytes_.size() < kHugePage / 2) return false;
    const size_t before = bytes_.nbytes();
    bytes_.reserve(bytes_.size() + kPiecesAhead * piece_bytes_);
    return bytes_.nbytes() > before;
  }

  // In reverse, so that a refill takes them in their old order.
  void give_back(uint8_t* const* pieces, size_t count) {
    while (count > 0) free_.push_back(pieces[--count]);
  }

 private:
  static constexpr size_t kPiecesAhead = 4;  // A split takes up to two.

  size_t piece_bytes_;
  PagedArray<uint8_t> bytes_;
  std::vector<uint8_t*> free_;
};

}  // namespace ecore::knn::kdtree

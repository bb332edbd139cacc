// Hands out the indices of a table, always the lowest free one.
//
// Lowest-first keeps the table dense, and makes the allocator's state a function of which indices
// are in use, so a file need not store it. The freed indices below size() form a min-heap: taking
// and freeing are O(log freed), and freeing never allocates.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/paged_array.hpp"

namespace ecore::replay {

class IndexAllocator {
 public:
  explicit IndexAllocator(size_t limit) : freed_(limit, Addresses::as_needed) {}

  size_t size() const { return size_; }  // one past the highest index ever taken
  size_t used() const { return size_ - num_freed_; }
  size_t available() const { return freed_.max_size() - used(); }

  // Prepares for `count` take() calls, or as many as are available. Returns the table size they
  // need.
  size_t reserve(size_t count) {
    const size_t needed = std::max(size_, used() + std::min(count, available()));
    freed_.grow(needed);
    return needed;
  }

  // Requires a reserve() and available() > 0.
  uint32_t take() noexcept {
    if (num_freed_ == 0) return static_cast<uint32_t>(size_++);
    std::pop_heap(freed_.data(), freed_.data() + num_freed_, std::greater<>());
    return freed_[--num_freed_];
  }

  void free(uint32_t index) noexcept {
    freed_[num_freed_++] = index;
    std::push_heap(freed_.data(), freed_.data() + num_freed_, std::greater<>());
  }

  void clear() {
    size_ = num_freed_ = 0;
    freed_.clear();
  }

  size_t nbytes() const { return num_freed_ * sizeof(uint32_t); }

 private:
  PagedArray<uint32_t> freed_;
  size_t size_ = 0, num_freed_ = 0;
};

}  // namespace ecore::replay

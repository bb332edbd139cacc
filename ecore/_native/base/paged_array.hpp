// An array that reserves its addresses at once and commits memory as it grows.
//
// Layout: one mapping of max_size() elements, aligned to a cache line at least. Small arrays
// come from the heap instead, because a process may hold only so many mappings.
// Invariants: elements never move, and those past size() are zero bytes.
// Complexity: all is O(1) but clear(), and the one switch to huge pages.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>

#include "base/platform.hpp"

namespace ecore {

constexpr size_t round_up(size_t n, size_t multiple) {
  return (n + multiple - 1) / multiple * multiple;
}

// The untyped memory under a PagedArray.
class Pages {
 public:
  Pages() = default;

  explicit Pages(size_t bytes) : bytes_(round_up(std::max<size_t>(bytes, 1), kCacheLine)) {
    if (on_heap()) {
      base_ = start_ = static_cast<char*>(std::aligned_alloc(kCacheLine, bytes_));
      if (!base_) throw std::bad_alloc();
      std::memset(start_, 0, bytes_);
      return;
    }
    bytes_ = round_up(bytes_, kHugePage);
    base_ = reserve_pages(bytes_ + kHugePage);
    const auto address = reinterpret_cast<uintptr_t>(base_);
    start_ = base_ + (round_up(address, kHugePage) - address);
  }

  Pages(Pages&& other) noexcept { swap(other); }
  Pages& operator=(Pages&& other) noexcept {
    swap(other);
    return *this;
  }

  ~Pages() {
    if (on_heap()) {
      std::free(base_);
    } else {
      release_pages(base_, bytes_ + kHugePage);
    }
  }

  char* start() const { return start_; }
  size_t committed() const { return on_heap() ? bytes_ : used_; }

  // Notes that the first `bytes` are in use. Huge pages would bloat a small array, so they start
  // once it is large or complete.
  void use(size_t bytes, bool complete) {
    used_ = std::max(used_, bytes);
    if (huge_ || used_ < (complete ? kHugePage : kHugePagesFrom)) return;
    huge_ = true;
    commit_in_huge_pages(start_, bytes_, std::min(bytes_, kHugePagesFrom));
  }

  // Zeroes everything, and gives mapped memory back to the system.
  void reset() {
    if (!on_heap()) {
      reserve_pages(bytes_, start_);
    } else if (used_ > 0) {
      std::memset(start_, 0, used_);
    }
    used_ = 0;
    huge_ = false;
  }

 private:
  static constexpr size_t kHeapUpTo = 32 << 10;
  static constexpr size_t kHugePagesFrom = 8 << 20;

  bool on_heap() const { return bytes_ <= kHeapUpTo; }

  void swap(Pages& other) noexcept {
    std::swap(base_, other.base_);
    std::swap(start_, other.start_);
    std::swap(bytes_, other.bytes_);
    std::swap(used_, other.used_);
    std::swap(huge_, other.huge_);
  }

  char* start_ = nullptr;
  char* base_ = nullptr;
  size_t bytes_ = 0;
  size_t used_ = 0;
  bool huge_ = false;
};

template <class T>
class PagedArray {
  static_assert(std::is_trivially_copyable_v<T>, "elements start life as zero bytes");

 public:
  PagedArray() = default;
  explicit PagedArray(size_t max_size) : pages_(bytes_for(max_size)), max_size_(max_size) {}

  size_t size() const { return size_; }
  size_t max_size() const { return max_size_; }
  bool empty() const { return size_ == 0; }
  size_t nbytes() const { return pages_.committed(); }

  T* data() { return reinterpret_cast<T*>(pages_.start()); }
  const T* data() const { return reinterpret_cast<const T*>(pages_.start()); }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }

  // Sanitizers cannot see into a mapping, so their builds rely on these assertions.
  T& operator[](size_t i) {
    assert(i < size_);
    return data()[i];
  }
  const T& operator[](size_t i) const {
    assert(i < size_);
    return data()[i];
  }
  T& back() { return (*this)[size_ - 1]; }

  // Makes size() at least `size`. Throws std::bad_alloc past max_size(), and never otherwise.
  void grow(size_t size) {
    if (size <= size_) return;
    if (size > max_size_) throw std::bad_alloc();
    size_ = size;
    pages_.use(size * sizeof(T), size == max_size_);
  }

  void push_back(const T& value) {
    grow(size_ + 1);
    back() = value;
  }

  T pop_back() {
    const T value = back();
    std::memset(static_cast<void*>(&back()), 0, sizeof(T));
    --size_;
    return value;
  }

  void clear() {
    pages_.reset();
    size_ = 0;
  }

 private:
  static size_t bytes_for(size_t count) {
    if (count > (SIZE_MAX >> 2) / sizeof(T)) throw std::bad_alloc();
    return count * sizeof(T);
  }

  Pages pages_;
  size_t size_ = 0;
  size_t max_size_ = 0;
};

}  // namespace ecore

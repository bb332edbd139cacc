// An array that reserves its addresses at once and commits memory as it grows.
//
// Layout: one mapping of max_size() elements, aligned to a cache line at least. Small arrays come
// from the heap instead, at their first use, because a process may hold only so many mappings.
// An array that is given a folder maps a scratch file there, whatever its size.
// Invariants: elements past size() are zero bytes. Elements never move, if the array takes its
// addresses at once. Growth may throw std::bad_alloc, and then changes nothing. It does so too
// where it would pass a container's memory limit.
// Complexity: amortised O(1) an element. Taking a huge page can cost milliseconds, so an array that
// grows by single rows takes one at a time, and not in the same row as other arrays.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

#include "base/platform.hpp"
#include "base/runtime.hpp"
#include "base/scratch_file.hpp"

namespace ecore {

constexpr size_t round_up(size_t n, size_t multiple) {
  return (n + multiple - 1) / multiple * multiple;
}

// Taking addresses as needed suits an array whose worst case is far beyond its usual size.
// Taking them once large suits one of thousands, most of which stay far smaller than a page. Such
// an array grows on the heap until then, and its elements move.
enum class Addresses { at_once, as_needed, once_large };

// The untyped memory under a PagedArray.
class Pages {
 public:
  static constexpr size_t kHeapUpTo = 32 << 10;

  Pages() = default;

  Pages(size_t bytes, Addresses addresses, ScratchFolder* folder = nullptr)
      : limit_(round_up(bytes, kCacheLine)) {
    if (folder && bytes > 0) {
      file_ = std::make_unique<ScratchFile>(*folder);
      if (addresses == Addresses::at_once) map_whole_file();
      return;
    }
    if (on_heap() || addresses == Addresses::as_needed) return;
    // An array that can hold a huge page starts on one.
    const size_t alignment = limit_ < kHugePage ? page_bytes() : kHugePage;
    mapped_ = round_up(limit_, alignment) + (limit_ < kHugePage ? 0 : kHugePage);
    base_ = reserve_pages(mapped_);
    const auto address = reinterpret_cast<uintptr_t>(base_);
    start_ = base_ + (round_up(address, alignment) - address);
  }

  Pages(Pages&& other) noexcept { swap(other); }
  Pages& operator=(Pages&& other) noexcept {
    swap(other);
    return *this;
  }

  ~Pages() {
    runtime().memory.give_back(charged_);
    if (on_heap()) {
      std::free(base_);
    } else if (base_) {
      release_pages(base_, mapped_);
    }
  }

  // Null until the first use, unless addresses were reserved at once.
  char* start() const { return start_; }
  size_t nbytes() const { return on_heap() && base_ ? limit_ : used_; }

  size_t limit() const { return limit_; }

  // Makes the first `bytes` usable.
  void use(size_t bytes) {
    if (bytes <= used_) return;
    may_fail();
    if (bytes > std::min(committed_, huge_page_due_)) commit(bytes);
    used_ = bytes;
  }

  // Zeroes everything. The first `kept` bytes stay usable, and the rest goes back to the system.
  void reset(size_t kept) {
    if (file_) return reset_file(kept);
    if (on_heap() && kept == 0) {
      *this = Pages(limit_, Addresses::as_needed);
      return;
    }
    const size_t zeroed = on_heap() ? used_ : round_up(kept, page_bytes());
    if (zeroed > 0) std::memset(start_, 0, zeroed);
    if (!on_heap() && committed_ > zeroed) {
      decommit_pages(start_ + zeroed, (huge_ ? room() : committed_) - zeroed);
      if (std::exchange(huge_, 0)) commit_in_small_pages(start_, room());
      huge_page_due_ = due_after(0);
      committed_ = zeroed;
      runtime().memory.give_back(std::exchange(charged_, zeroed) - zeroed);
    }
    used_ = kept;
  }

 private:
  // Huge pages would bloat a small array. Up to this size, it grows in small pages, and each huge
  // page's worth of them is replaced when it is nearly full.
  static constexpr size_t kHugePagesFrom = 8 << 20;
  // An array that jumps far ahead may never touch the pages that it skips. So only this much of
  // the end of a jump is committed at once, and the rest when it is first written.
  static constexpr size_t kMaxCommit = 4 << 20;
  static constexpr size_t kMaxFileStride = 64 << 20;

  bool on_heap() const { return limit_ <= kHeapUpTo && !file_; }
  size_t room() const { return mapped_ - (start_ - base_); }

  void commit(size_t bytes) {
    if (on_heap()) return allocate();
    // Committing a little ahead keeps system calls rare.
    const size_t ahead = std::min(bytes / 32, kMaxCommit / 8);
    const size_t end = round_up(std::min(bytes + ahead, limit_), page_bytes());
    if (file_) return commit_in_file(bytes, end);
    take_huge_pages(bytes);
    if (bytes <= committed_) return;
    make_room(end);
    commit_up_to(end);
  }

  // Takes the huge pages that are due in an array of this size.
  void take_huge_pages(size_t bytes) {
    size_t huge = huge_;
    while (bytes > due_after(huge)) huge += kHugePage;
    if (huge > huge_) {
      const size_t end = round_up(std::min(huge, limit_), page_bytes());
      make_room(end);
      const size_t small = std::exchange(huge_, huge) <= kHugePagesFrom ? committed_ : 0;
      const size_t replaced = std::min({round_up(small, kHugePage), huge, room()});
      commit_in_huge_pages(start_, room(), replaced);
      commit_up_to(end);
      if (huge < std::min(limit_, kHugePagesFrom)) commit_in_small_pages(start_, room());
    }
    huge_page_due_ = due_after(huge);
  }

  // The size at which the array takes the huge page that follows its first `huge` bytes. Arrays
  // often grow side by side, so each is early by an amount of its own, which its address picks.
  size_t due_after(size_t huge) const {
    if (limit_ < kHugePage || huge >= limit_) return SIZE_MAX;
    const uint64_t scattered = reinterpret_cast<uintptr_t>(start_) * 0x9E3779B97F4A7C15;
    const size_t early = kHugePage / 64 + (scattered >> 32) % (kHugePage / 8);
    return huge < kHugePagesFrom ? std::min(huge + kHugePage, limit_) - 2 * early : huge - early;
  }

  void make_room(size_t bytes) {
    charge(bytes);
    if (bytes > room()) take_addresses(bytes);
  }

  void commit_up_to(size_t end) {
    if (end <= committed_) return;
    const size_t begin = std::max(committed_, end - std::min(end, kMaxCommit));
    commit_pages(start_ + begin, end - begin);
    committed_ = end;
  }

  // Counts the first `bytes` against the process's memory budget.
  void charge(size_t bytes) {
    if (bytes <= charged_) return;
    runtime().memory.take(bytes - charged_);
    charged_ = bytes;
  }

  void allocate() {
    if (base_) return;
    charge(limit_);
    base_ = start_ = static_cast<char*>(std::aligned_alloc(kCacheLine, limit_));
    if (!base_) throw std::bad_alloc();
    std::memset(start_, 0, limit_);
    committed_ = limit_;
  }

  void take_addresses(size_t bytes) {
    const size_t mapped = round_up(bytes + bytes / 2, bytes < kHugePage ? page_bytes() : kHugePage);
    base_ = start_ = base_ ? extend_pages(base_, mapped_, mapped) : reserve_pages(mapped);
    mapped_ = mapped;
  }

  // A file ends a little after its array, as a mapping does, for code that reads whole vectors.
  static size_t file_bytes(size_t bytes) { return round_up(bytes + kCacheLine, page_bytes()); }

  void map_whole_file() {
    file_->map(file_bytes(limit_));
    start_ = file_->start();
    // A huge page is read and written back whole, which pays only in a file that stays cached.
    if (limit_ >= kHugePagesFrom && limit_ <= physical_memory_bytes() / 16) {
      commit_in_huge_pages(start_, file_->mapped(), 0);
    }
  }

  // Commits at least `bytes`, and up to `end` if the disk has room.
  void commit_in_file(size_t bytes, size_t end) {
    if (bytes <= committed_) return;
    // Growing in long strides keeps a file in few pieces on the disk.
    const size_t stride = std::min(end / 8, kMaxFileStride);
    const size_t ahead = round_up(file_bytes(end + stride), end < kHugePage ? 1 : kHugePage);
    const size_t wanted = std::min(ahead, file_bytes(limit_));
    if (wanted > file_->mapped()) {
      file_->map(round_up(wanted + wanted / 2, page_bytes()));
      start_ = file_->start();
    }
    file_->grow(file_bytes(bytes), wanted);
    end = std::min(end, file_->size() - kCacheLine);
    const size_t begin = std::max(committed_, end - std::min(end, kMaxCommit));
    file_->commit(begin - begin % page_bytes(), end);
    committed_ = end;
  }

  void reset_file(size_t kept) {
    file_->shrink(kept == 0 ? 0 : file_bytes(kept));
    if (kept > 0) std::memset(start_, 0, file_bytes(kept));
    committed_ = used_ = kept;
  }

  void swap(Pages& other) noexcept {
    std::swap(file_, other.file_);
    std::swap(start_, other.start_);
    std::swap(base_, other.base_);
    std::swap(limit_, other.limit_);
    std::swap(mapped_, other.mapped_);
    std::swap(committed_, other.committed_);
    std::swap(charged_, other.charged_);
    std::swap(used_, other.used_);
    std::swap(huge_, other.huge_);
    std::swap(huge_page_due_, other.huge_page_due_);
  }

  char* start_ = nullptr;
  char* base_ = nullptr;  // Where the mapping or the heap block starts. A file keeps its own.
  std::unique_ptr<ScratchFile> file_;
  size_t limit_ = 0;
  size_t mapped_ = 0;
  size_t committed_ = 0;
  size_t charged_ = 0;
  size_t used_ = 0;
  size_t huge_ = 0;  // The leading bytes for which huge pages have been asked.
  size_t huge_page_due_ = SIZE_MAX;
};

template <class T>
class PagedArray {
  static_assert(std::is_trivially_copyable_v<T>, "elements start life as zero bytes");

 public:
  PagedArray() = default;
  explicit PagedArray(size_t max_size, Addresses addresses = Addresses::at_once,
                      ScratchFolder* folder = nullptr)
      : pages_(addresses == Addresses::once_large ? 0 : bytes_for(max_size), addresses, folder),
        max_size_(max_size),
        starts_small_(addresses == Addresses::once_large) {}

  size_t size() const { return size_; }
  size_t max_size() const { return max_size_; }
  bool empty() const { return size_ == 0; }
  size_t nbytes() const { return pages_.nbytes(); }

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

  // After this, growing to `size` or max_size(), whichever is less, cannot fail.
  void reserve(size_t size) {
    const size_t bytes = std::min(size, max_size_) * sizeof(T);
    if (bytes > pages_.limit()) move_to_hold(bytes);
    pages_.use(bytes);
  }

  // Makes size() at least `size`.
  void grow(size_t size) {
    if (size <= size_) return;
    if (size > max_size_) throw std::bad_alloc();
    reserve(size);
    size_ = size;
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

  // Leaves `kept` elements, which it must have had, as zero bytes. It cannot fail.
  void clear(size_t kept = 0) {
    if (starts_small_ && kept == 0) {
      pages_ = Pages();
    } else {
      pages_.reset(kept * sizeof(T));
    }
    size_ = kept;
  }

 private:
  static size_t bytes_for(size_t count) {
    if (count > (SIZE_MAX >> 2) / sizeof(T)) throw std::bad_alloc();
    return count * sizeof(T);
  }

  __attribute__((noinline)) void move_to_hold(size_t bytes) {
    const size_t roomy = bytes + bytes / 2 + 256, most = bytes_for(max_size_);
    Pages larger(roomy > Pages::kHeapUpTo ? most : std::min(roomy, most), Addresses::at_once);
    larger.use(bytes);
    if (size_ > 0) std::memcpy(larger.start(), pages_.start(), size_ * sizeof(T));
    pages_ = std::move(larger);
  }

  Pages pages_;
  size_t size_ = 0;
  size_t max_size_ = 0;
  bool starts_small_ = false;
};

}  // namespace ecore

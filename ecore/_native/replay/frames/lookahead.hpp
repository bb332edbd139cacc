// The stored bytes of frames that will soon be decoded, fetched a little at a time.
//
// Decoding residuals keeps the CPU busy and leaves memory idle, so the decoder calls fetch() as it
// goes, and the next frames arrive meanwhile. This is only a hint: whatever it drops or never gets
// to is read when it is needed. Each call is O(1).
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/platform.hpp"

namespace ecore::replay {

class Lookahead {
 public:
  // A full queue drops its oldest range, which has probably been read by now.
  void add(const uint8_t* bytes, size_t size) noexcept {
    if (added_ - taken_ == kRanges) ++taken_;
    const auto start = reinterpret_cast<uintptr_t>(bytes);
    queue_[added_++ % kRanges] = {start, start + size};
  }

  template <size_t kLines>
  ECORE_INLINE void fetch() noexcept {
    if (current_.next >= current_.end) {
      if (taken_ == added_) return;
      current_ = queue_[taken_++ % kRanges];
    }
    for (size_t line = 0; line < kLines; ++line, current_.next += kCacheLine) {
      prefetch(reinterpret_cast<const void*>(current_.next));
    }
  }

 private:
  static constexpr size_t kRanges = 32;

  // These are integers because the last lines fetched may lie past the end.
  struct Range {
    uintptr_t next, end;
  };

  Range current_{}, queue_[kRanges];
  size_t added_ = 0, taken_ = 0;
};

}  // namespace ecore::replay

// Notices when mapped files have left the page cache, and has the disk read many pages at once.
//
// Left alone, each missing page is a fault that waits for the disk before the next is asked for.
// Both classes here only ever affect speed.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "base/scratch_file.hpp"

namespace ecore {

// Asking whether a page is cached is a system call, so it is done for a few items only, and rarely
// enough to take under a hundredth of the time. A read that had to wait earns the next one more.
class CacheWatch {
 public:
  // Whether a read of `count` items is likely to need the disk. is_cached(i) tests one of them.
  template <class Test>
  bool seems_cold(size_t count, Test&& is_cached) {
    const auto now = std::chrono::steady_clock::now();
    const size_t earned = hits_wanted_ > 0 ? kMaxTests : (now - last_test_) / kPause;
    const size_t tests = std::min({earned, kMaxTests, count});
    if (tests > 0) last_test_ = now;
    for (size_t k = 0; k < tests; ++k) {
      if (!is_cached((turn_++ + k * count / tests) % count)) {
        hits_wanted_ = kHitsToSeemWarm;
        break;
      }
      hits_wanted_ -= hits_wanted_ > 0;
    }
    return hits_wanted_ > 0;
  }

 private:
  static constexpr std::chrono::microseconds kPause{200};
  static constexpr size_t kMaxTests = 8;
  // One miss costs as much as asking for a hundred cached pages, so doubt counts as cold.
  static constexpr size_t kHitsToSeemWarm = 128;

  std::chrono::steady_clock::time_point last_test_;
  size_t hits_wanted_ = 0, turn_ = 0;
};

// Collects the bytes that a read will need, to ask for them in few and long requests.
class PageRequests {
 public:
  void add(const void* address, size_t bytes) {
    if (bytes == 0) return;
    const auto start = reinterpret_cast<uintptr_t>(address);
    const Run run{start & ~page_mask_, (start + bytes + page_mask_) & ~page_mask_};
    if (runs_.empty() || !join(runs_.back(), run)) runs_.push_back(run);
  }

  // Starts the reads, and returns without waiting for them.
  void send() {
    std::sort(runs_.begin(), runs_.end());
    for (size_t i = 0; i < runs_.size();) {
      Run run = runs_[i++];
      while (i < runs_.size() && join(run, runs_[i])) ++i;
      start_reading(run.first, run.second);
    }
    runs_.clear();
  }

 private:
  using Run = std::pair<uintptr_t, uintptr_t>;

  static bool join(Run& run, Run other) {
    if (other.first > run.second || other.second < run.first) return false;
    run = {std::min(run.first, other.first), std::max(run.second, other.second)};
    return true;
  }

  const uintptr_t page_mask_ = page_bytes() - 1;
  std::vector<Run> runs_;
};

}  // namespace ecore

// Wakes threads that wait for some condition kept elsewhere.
//
// A waiter takes a ticket while it can still see the condition, then sleeps unless the bell has
// rung since. So no ring is missed between the look and the sleep.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace ecore {

class Bell {
 public:
  uint64_t ticket() {
    std::lock_guard<std::mutex> guard(mutex_);
    return rings_;
  }

  void ring() {
    std::lock_guard<std::mutex> guard(mutex_);
    ++rings_;
    rung_.notify_all();
  }

  void wait(uint64_t ticket, int milliseconds) {
    std::unique_lock<std::mutex> guard(mutex_);
    rung_.wait_for(guard, std::chrono::milliseconds(milliseconds),
                   [&] { return rings_ != ticket; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable rung_;
  uint64_t rings_ = 0;
};

// How many object locks the calling thread holds.
inline thread_local int locks_held_here = 0;

}  // namespace ecore

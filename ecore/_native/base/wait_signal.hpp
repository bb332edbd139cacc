// Wakes threads that wait for some condition kept elsewhere.
//
// A waiter takes a ticket while it can still see the condition, then sleeps unless notify() has
// been called since. So no notice is missed between the look and the sleep.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace ecore {

class WaitSignal {
 public:
  uint64_t ticket() {
    std::lock_guard<std::mutex> guard(mutex_);
    return notices_;
  }

  void notify() {
    std::lock_guard<std::mutex> guard(mutex_);
    ++notices_;
    notified_.notify_all();
  }

  void wait(uint64_t ticket, int milliseconds) {
    std::unique_lock<std::mutex> guard(mutex_);
    notified_.wait_for(guard, std::chrono::milliseconds(milliseconds),
                       [&] { return notices_ != ticket; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable notified_;
  uint64_t notices_ = 0;
};

// How many object locks the calling thread holds, and whether it has ever taken one.
inline thread_local int locks_held_here = 0;
inline thread_local bool thread_is_prepared = false;

}  // namespace ecore

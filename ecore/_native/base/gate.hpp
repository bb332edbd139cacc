// Lets native threads into an object without the GIL, in turn with the Python thread that has the
// object's lock.
//
// A free gate is taken, and an unwanted one left, with one atomic instruction. Otherwise whoever
// leaves hands it to the first in line, so nobody starves. The one Python thread goes to the front
// of the line, and so waits for a single native thread however many there are.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace ecore {

class Gate {
 public:
  bool try_enter() {
    State expected = kFree;
    return state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire);
  }

  // For a native thread.
  void enter() {
    if (try_enter()) return;
    std::unique_lock<std::mutex> guard(mutex_);
    if (enter_or_mark_wanted()) return;
    Waiter waiter;
    *link_to(nullptr) = &waiter;
    waiter.woken.wait(guard, [&] { return waiter.has_gate; });
  }

  // For the Python thread, which must look for signals now and then. Returns whether it is in.
  bool enter_within(int milliseconds) {
    std::unique_lock<std::mutex> guard(mutex_);
    if (enter_or_mark_wanted()) return true;
    Waiter waiter;
    waiter.next = first_;
    first_ = &waiter;
    const auto has_gate = [&] { return waiter.has_gate; };
    if (waiter.woken.wait_for(guard, std::chrono::milliseconds(milliseconds), has_gate))
      return true;
    *link_to(&waiter) = waiter.next;
    return false;
  }

  void leave() {
    State expected = kHeld;
    if (state_.compare_exchange_strong(expected, kFree, std::memory_order_release)) return;
    std::lock_guard<std::mutex> guard(mutex_);
    Waiter* waiter = first_;
    if (waiter) first_ = waiter->next;
    state_ = !waiter ? kFree : first_ ? kWanted : kHeld;
    if (!waiter) return;
    waiter->has_gate = true;
    waiter->woken.notify_one();
  }

 private:
  enum State { kFree, kHeld, kWanted };  // A wanted gate is held, and may have waiters.

  struct Waiter {
    std::condition_variable woken;
    bool has_gate = false;
    Waiter* next = nullptr;
  };

  bool enter_or_mark_wanted() { return state_.exchange(kWanted) == kFree; }

  Waiter** link_to(Waiter* waiter) {
    Waiter** link = &first_;
    while (*link != waiter) link = &(*link)->next;
    return link;
  }

  std::atomic<State> state_{kFree};
  std::mutex mutex_;  // Guards the line.
  Waiter* first_ = nullptr;
};

}  // namespace ecore

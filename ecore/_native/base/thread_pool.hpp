// A small pool that runs one parallel loop at a time, with the caller taking part.
//
// Workers start at the first loop that wants them, sleep between loops and never exit, so a pool
// is never destroyed. A caller that finds the pool busy runs its loop alone instead of waiting.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/platform.hpp"

namespace ecore {

class ThreadPool {
 public:
  // Calls task(i) once for each i below `count`, on at most `threads` threads. If a task throws,
  // those not yet begun are skipped and the first exception is rethrown here.
  void run(size_t count, size_t threads, const std::function<void(size_t)>& task) {
    Loop loop{task, count};
    const bool shared = offer(loop, threads - 1);
    loop.work();
    if (shared) withdraw();
    if (loop.error) std::rethrow_exception(loop.error);
  }

 private:
  struct Loop {
    const std::function<void(size_t)>& task;
    const size_t count;
    std::atomic<size_t> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};

    void work() {
      try {
        for (size_t i; !failed && (i = next++) < count;) task(i);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
  };

  bool offer(Loop& loop, size_t helpers) {
    {
      std::lock_guard<std::mutex> guard(mutex_);
      if (loop_) return false;
      try {
        for (; workers_ < helpers; ++workers_) std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        // The system gives no more threads: those that we have will do.
      }
      loop_ = &loop;
      vacancies_ = helpers;
    }
    offered_.notify_all();
    return true;
  }

  void withdraw() {
    std::unique_lock<std::mutex> guard(mutex_);
    vacancies_ = 0;
    finished_.wait(guard, [this] { return working_ == 0; });
    loop_ = nullptr;
  }

  void serve() {
    prepare_to_throw();
    std::unique_lock<std::mutex> guard(mutex_);
    for (;;) {
      offered_.wait(guard, [this] { return vacancies_ > 0; });
      --vacancies_;
      ++working_;
      Loop* loop = loop_;
      guard.unlock();
      loop->work();
      guard.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable offered_, finished_;
  Loop* loop_ = nullptr;
  size_t workers_ = 0;
  size_t vacancies_ = 0;
  size_t working_ = 0;
};

}  // namespace ecore

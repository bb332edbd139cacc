// Several callers share the pool at once, and some of their loops throw. For ThreadSanitizer.
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/runtime.hpp"

namespace {

bool every_task_runs_once(size_t count) {
  std::vector<int> runs(count);
  ecore::parallel_for(count, [&](size_t i) { ++runs[i]; });
  return runs == std::vector<int>(count, 1);
}

bool an_exception_reaches_the_caller(size_t count) {
  try {
    ecore::parallel_for(count, [&](size_t i) {
      if (i >= count / 2) throw std::runtime_error("expected");
    });
  } catch (const std::runtime_error&) {
    return true;
  }
  return false;
}

}  // namespace

int main() {
  std::atomic<int> failures{0};
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&] {
      for (size_t round = 1; round <= 1000; ++round) {
        ecore::runtime().threads = 1 + round % 4;
        failures += !every_task_runs_once(round) + !an_exception_reaches_the_caller(round);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  std::printf("thread pool: %d failures\n", failures.load());
  return failures != 0;
}

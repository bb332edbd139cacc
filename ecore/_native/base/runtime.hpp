// What the whole process shares: the SIMD level, the thread count, the pool and the memory budget.
//
// Every extension module has its own copy of this header's variables, so each points
// `shared_runtime` at one module's Runtime as it is imported.
//
// Vector code lives in functions marked ECORE_TARGET_*, and is chosen by simd_level() outside
// its loops. The level may change between calls, so no stored data may depend on it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>

#include "base/memory_budget.hpp"
#include "base/platform.hpp"
#include "base/thread_pool.hpp"

namespace ecore {

inline Simd best_simd() {
  for (Simd level : {Simd::avx512, Simd::avx2, Simd::neon}) {
    if (cpu_supports(level)) return level;
  }
  return Simd::scalar;
}

struct Runtime {
  std::atomic<Simd> simd{best_simd()};
  std::atomic<size_t> threads{1};
  ThreadPool* pool = new ThreadPool;
  MemoryBudget memory;

  // The old pool's threads stayed in the parent, perhaps holding its mutex, so it is abandoned.
  void after_fork() { pool = new ThreadPool; }
};

inline Runtime own_runtime;
inline Runtime* shared_runtime = &own_runtime;

inline Runtime& runtime() { return *shared_runtime; }
inline Simd simd_level() { return runtime().simd.load(std::memory_order_relaxed); }
inline size_t num_threads() { return runtime().threads.load(std::memory_order_relaxed); }

// Whether ECORE_TARGET_AVX2 code should run: it serves the AVX-512 level too.
inline bool use_avx2() { return simd_level() == Simd::avx2 || simd_level() == Simd::avx512; }

// Calls task(i) for each i below `count`, in any order and on any of the pool's threads.
// Waking a worker costs tens of microseconds, so only large calls should come here.
template <class Task>
void parallel_for(size_t count, Task&& task) {
  const size_t threads = std::min(count, num_threads());
  if (threads > 1) return runtime().pool->run(count, threads, std::ref(task));
  for (size_t i = 0; i < count; ++i) task(i);
}

}  // namespace ecore

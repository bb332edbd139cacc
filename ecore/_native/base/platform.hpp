// All that ecore asks of the operating system and the compiler: memory, CPU features and builtins.
//
// A port to another system or compiler starts here. Beyond this header, only scratch_file.hpp and
// the vector kernels use anything outside standard C++17.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <new>

// A test build leaves out Linux's own calls, to run the code that other systems get.
#if defined(__linux__) && !defined(ECORE_WITHOUT_LINUX_CALLS)
#define ECORE_LINUX 1
#endif

#if defined(__x86_64__)
#define ECORE_X86 1
#define ECORE_TARGET_AVX2 __attribute__((target("avx2,fma,bmi,bmi2,popcnt")))
#define ECORE_TARGET_AVX512 \
  __attribute__((target("avx2,fma,bmi,bmi2,popcnt,avx512bw,avx512dq,avx512vl,avx512vnni")))
#elif defined(__aarch64__)
#define ECORE_NEON 1
#endif

#define ECORE_INLINE inline __attribute__((always_inline))

// A test build asks this before it takes any memory. See tests/native/failing_allocations.cpp.
extern "C" bool ecore_allocation_fails();

namespace ecore {

// Memory.

#ifdef ECORE_FAIL_ALLOCATIONS
inline void may_fail() {
  if (ecore_allocation_fails()) throw std::bad_alloc();
}
#else
inline void may_fail() {}
#endif

inline constexpr size_t kCacheLine = 64;
inline constexpr size_t kHugePage = 2 << 20;

inline size_t page_bytes() {
  static const auto bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

inline size_t physical_memory_bytes() { return page_bytes() * sysconf(_SC_PHYS_PAGES); }

// The functions that take memory or addresses throw std::bad_alloc, and then have changed nothing.

// Reserves addresses that read as zeros, with no memory behind them yet.
inline char* reserve_pages(size_t bytes) {
  may_fail();
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
#ifdef ECORE_LINUX
  madvise(address, bytes, MADV_NOHUGEPAGE);
#endif
  return static_cast<char*>(address);
}

inline void release_pages(char* start, size_t bytes) { munmap(start, bytes); }

// Makes a reservation larger. It keeps its contents, and may move.
inline char* extend_pages(char* start, size_t bytes, size_t new_bytes) {
#ifdef ECORE_LINUX
  may_fail();
  void* address = mremap(start, bytes, new_bytes, MREMAP_MAYMOVE);
  if (address == MAP_FAILED) throw std::bad_alloc();
#else
  void* address = std::memcpy(reserve_pages(new_bytes), start, bytes);
  release_pages(start, bytes);
#endif
  return static_cast<char*>(address);
}

// Puts memory behind reserved pages now, so that a refusal is an error here and not a signal at
// the first write. Before Linux 5.14, and on other systems, that first write commits them.
inline void commit_pages([[maybe_unused]] char* start, [[maybe_unused]] size_t bytes) {
#ifdef ECORE_LINUX
  constexpr int kPopulateWrite = 23;  // Older C libraries do not name MADV_POPULATE_WRITE.
  if (madvise(start, bytes, kPopulateWrite) != 0 && (errno == ENOMEM || errno == EFAULT)) {
    throw std::bad_alloc();
  }
#endif
}

// Gives the memory behind some pages back to the system. They read as zeros again.
inline void decommit_pages(char* start, size_t bytes) {
#ifdef ECORE_LINUX
  // Mapping fresh pages over them would, in a forked child, split the mapping for good.
  if (madvise(start, bytes, MADV_DONTNEED) == 0) return;
#else
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  if (mmap(start, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED) return;
#endif
  std::memset(start, 0, bytes);  // Locked pages cannot be given back.
}

inline void commit_in_small_pages([[maybe_unused]] char* start, [[maybe_unused]] size_t bytes) {
#ifdef ECORE_LINUX
  madvise(start, bytes, MADV_NOHUGEPAGE);
#endif
}

// Asks for huge pages from now on, and for the first `used` bytes to be moved into them. Where the
// system refuses, small pages stay.
inline void commit_in_huge_pages([[maybe_unused]] char* start, [[maybe_unused]] size_t bytes,
                                 [[maybe_unused]] size_t used) {
#ifdef ECORE_LINUX
  constexpr int kCollapse = 25;  // This is MADV_COLLAPSE, which older C libraries do not name.
  madvise(start, bytes, MADV_HUGEPAGE);
  madvise(start, used, kCollapse);
#endif
}

inline void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // Without this, GCC drops the calls to a function that only prefetches.
}

// The same, but only as far as the second-level cache, which can wait for many more lines at once.
inline void prefetch_far(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

// Brings a cache line in by reading it. A tight loop of these overlaps all their misses, whereas
// some CPUs drop most of a burst of prefetches.
inline void load_line(const void* address) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

// Threads.

// A thread's first C++ exception needs some memory, and the process ends if there is none. This
// takes that memory early.
inline void prepare_to_throw() {
  [[maybe_unused]] const volatile int in_flight = std::uncaught_exceptions();
}

[[noreturn]] inline void sleep_for_ever() {
  for (;;) pause();
}

// Integers.

using Uint128 = __uint128_t;

// The product of two sizes. One that overflows could never be allocated, so it throws.
inline size_t checked_product(size_t a, size_t b) {
  size_t product;
  if (__builtin_mul_overflow(a, b, &product)) throw std::bad_alloc();
  return product;
}

// The fewest bits that can number this many things.
inline int bits_for(size_t count) { return count <= 1 ? 0 : 64 - __builtin_clzll(count - 1); }

// The position of the lowest set bit. There must be one.
ECORE_INLINE size_t lowest_bit(uint64_t bits) { return static_cast<size_t>(__builtin_ctzll(bits)); }

// The number of set bits. This is one instruction in a vector kernel, and a library call elsewhere.
ECORE_INLINE size_t count_bits(uint32_t bits) {
  return static_cast<size_t>(__builtin_popcount(bits));
}

// CPU features.

enum class Simd { scalar, avx2, avx512, neon };

inline bool cpu_supports(Simd level) {
#if defined(ECORE_X86)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  if (level == Simd::avx2) return avx2;
  if (level == Simd::avx512) {
    return avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  }
#elif defined(ECORE_NEON)
  if (level == Simd::neon) return true;
#endif
  return level == Simd::scalar;
}

}  // namespace ecore

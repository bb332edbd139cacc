// Makes ecore's n-th allocation fail. scripts/sanitize preloads this library into Python.
//
// It sees operator new by standing in front of it. The test build reports the rest itself: every
// reservation of addresses, and every growth of a PagedArray, however small.
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <new>

namespace {

std::atomic<bool> armed{false}, keeps_failing{false};
std::atomic<long> countdown{0}, failures{0};

// NumPy's own C++ must not fail. Strings allocate from inside the standard library.
bool is_ours(void* caller) {
  Dl_info info;
  return dladdr(caller, &info) &&
         (std::strstr(info.dli_fname, "/lib/ecore/") || std::strstr(info.dli_fname, "libstdc++"));
}

}  // namespace

// Lets `successes` allocations pass and fails the next, and with `persistent` all that follow.
extern "C" void ecore_start_failing(long successes, bool persistent) {
  countdown = successes;
  keeps_failing = persistent;
  failures = 0;
  armed = true;
}

// Returns how many allocations failed.
extern "C" long ecore_stop_failing() {
  armed = false;
  return failures;
}

extern "C" bool ecore_allocation_fails() {
  if (!armed) return false;
  const long left = countdown--;
  if (left > 0 || (left < 0 && !keeps_failing)) return false;
  ++failures;
  return true;
}

void* operator new(std::size_t bytes) {
  static auto* next = reinterpret_cast<void* (*)(std::size_t)>(dlsym(RTLD_NEXT, "_Znwm"));
  if (armed && is_ours(__builtin_return_address(0)) && ecore_allocation_fails()) {
    throw std::bad_alloc();
  }
  return next(bytes);
}

void* operator new(std::size_t bytes, std::align_val_t alignment) {
  using New = void*(std::size_t, std::align_val_t);
  static auto* next = reinterpret_cast<New*>(dlsym(RTLD_NEXT, "_ZnwmSt11align_val_t"));
  if (armed && is_ours(__builtin_return_address(0)) && ecore_allocation_fails()) {
    throw std::bad_alloc();
  }
  return next(bytes, alignment);
}

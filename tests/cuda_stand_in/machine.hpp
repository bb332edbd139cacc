// The two imaginary GPUs behind the CUDA stand-in: their memory, contexts, faults and meters.
//
// Layout: device memory is host memory, in blocks that each belong to one GPU. Work is done as it
// is queued, so nothing here shows how streams are ordered or how long a GPU would take.
// As in CUDA 12, a kernel is loaded at its first launch, which fails if the GPU is full by then.
// What would be undefined on a GPU aborts with a message. CUDA_STAND_IN_FAULT, which child
// processes inherit, may hold one of these:
//   full:N          no context fits on GPU N
//   no-kernels:N    every launch on GPU N fails, as on a GPU that the wheel has no code for
//   old:N           GPU N has compute capability 6
//   exclusive:PID   both GPUs are in exclusive-process mode, and that process holds them
//   taken:N         both are in that mode, and another process holds GPU N
//   compiling:PATH  a launch waits for as long as that file exists
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>

namespace stand_in {

constexpr int kGpus = 2;
constexpr int64_t kKernelBytes = 32 << 10;
constexpr int kRelaxedCapture = 2;

enum Error {
  kSuccess = 0,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kUnavailable = 46,
  kInvalidDevice = 101,
  kNoContext = 201,
  kNoKernelImage = 209,
  kLaunchFailure = 719,
  kCaptureUnsupported = 900,
};

// Tests read and set these through ctypes: tests/support/stand_in.py has the same fields.
struct Meters {
  int64_t uploads = 0, uploaded_bytes = 0, device_copies = 0, downloads = 0, waits = 0;
  int64_t searches = 0;
  int64_t contexts[kGpus] = {}, used_bytes[kGpus] = {};
  int64_t total_bytes = int64_t{16} << 30;  // Of each GPU.
  int64_t lost = 0;                         // While this is set, every call fails.
  int64_t capturing = 0;                    // While this is set, a CUDA graph is being captured.
  int64_t spoilt_captures = 0;              // The calls that would have spoilt that graph.
  double device_seconds = 0;                // The time spent on a GPU's arithmetic.
};

struct Block {
  size_t bytes;
  int gpu;
  bool metered;  // False once the meters have been reset.
};

struct Thread {
  int gpu = 0;
  bool has_context = false;
  int last_error = kSuccess;
  int capture_mode = 0;
};

struct Machine {
  Meters meters;
  std::map<const char*, Block> blocks;
  std::map<const void*, std::string> kernel_names;
  std::set<std::string> loaded_kernels[kGpus];
  std::mutex mutex;  // Guards `blocks` and `loaded_kernels`.
  pid_t owner = 0;   // The process that started CUDA.
};

// Never destroyed, because FAISS calls in while the process exits.
inline Machine& machine() {
  static Machine* const only = new Machine;
  return *only;
}

inline thread_local Thread thread;

[[noreturn]] inline void misuse(const std::string& what) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", what.c_str());
  std::abort();
}

// What follows "kind:" in CUDA_STAND_IN_FAULT, or null.
inline const char* fault(const char* kind) {
  const char* text = std::getenv("CUDA_STAND_IN_FAULT");
  const size_t length = std::strlen(kind);
  const bool named = text && std::strncmp(text, kind, length) == 0 && text[length] == ':';
  return named ? text + length + 1 : nullptr;
}

inline bool has_fault(const char* kind, int gpu) {
  const char* which = fault(kind);
  return which && std::atoi(which) == gpu;
}

inline int fail(int error) { return thread.last_error = error; }

inline int start_driver() {
  if (machine().owner == 0) machine().owner = getpid();
  return machine().owner == getpid() ? kSuccess : fail(kNotInitialized);
}

// Only a thread in relaxed mode may allocate, free or wait while a graph is being captured.
inline int check_capture() {
  if (!machine().meters.capturing || thread.capture_mode == kRelaxedCapture) return kSuccess;
  ++machine().meters.spoilt_captures;
  return fail(kCaptureUnsupported);
}

// As CUDA 12 does, this makes the GPU's context if there is none.
inline int make_current(int gpu) {
  if (const int error = start_driver()) return error;
  Meters& meters = machine().meters;
  if (meters.lost) return fail(kLaunchFailure);
  if (gpu < 0 || gpu >= kGpus) return fail(kInvalidDevice);
  if (!meters.contexts[gpu]) {
    if (const int error = check_capture()) return error;
    if (has_fault("full", gpu)) return fail(kOutOfMemory);
    if (fault("exclusive") && !has_fault("exclusive", getpid())) return fail(kUnavailable);
    if (has_fault("taken", gpu)) return fail(kUnavailable);
    meters.contexts[gpu] = 1;
  }
  thread.gpu = gpu;
  thread.has_context = true;
  return kSuccess;
}

inline int need_context() {
  return thread.has_context && !machine().meters.lost ? kSuccess : make_current(thread.gpu);
}

// Of the current GPU.
inline size_t free_bytes() {
  const std::lock_guard lock(machine().mutex);
  const Meters& meters = machine().meters;
  const int64_t kernel_bytes = kKernelBytes * machine().loaded_kernels[thread.gpu].size();
  return std::max<int64_t>(0, meters.total_bytes - meters.used_bytes[thread.gpu] - kernel_bytes);
}

// Returns false if the kernel is not yet on the current GPU, and does not fit.
inline bool load_kernel(const std::string& name) {
  const bool fits = free_bytes() >= kKernelBytes;
  const std::lock_guard lock(machine().mutex);
  std::set<std::string>& loaded = machine().loaded_kernels[thread.gpu];
  if (fits) loaded.insert(name);
  return loaded.count(name);
}

// The GPU that holds all of these bytes, or -1.
inline int gpu_holding(const void* start, size_t bytes) {
  const auto* address = static_cast<const char*>(start);
  const std::lock_guard lock(machine().mutex);
  auto after = machine().blocks.upper_bound(address);
  if (after == machine().blocks.begin()) return -1;
  const auto& [base, block] = *--after;
  return address + bytes <= base + block.bytes ? block.gpu : -1;
}

inline void require_on_gpu(const void* start, size_t bytes, const char* what) {
  if (gpu_holding(start, bytes) != thread.gpu) {
    misuse(std::string(what) + " is outside the current GPU's memory");
  }
}

// Counts its lifetime as the device's time.
class DeviceTime {
 public:
  ~DeviceTime() {
    machine().meters.device_seconds += std::chrono::duration<double>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace stand_in

// The calls of the CUDA driver, its runtime and cuBLAS that FAISS's flat search and ecore make.
//
// The types are declared here by their CUDA 12 layout, so that building needs no NVIDIA header.

#include <sys/mman.h>

#include <cmath>

#include "kernels.hpp"
#include "machine.hpp"

using namespace stand_in;

namespace {

struct Dim3 {
  unsigned x, y, z;
};

struct Stream {
  int gpu;
};

struct Launch {
  Dim3 grid, block;
  size_t shared_bytes;
  Stream* stream;
};

// The first fields of cudaDeviceProp, which hold all that FAISS reads.
struct Properties {
  char name[256], uuid[16], luid[8];
  unsigned luid_mask;
  size_t total_bytes, shared_bytes_per_block;
  int registers_per_block, warp_size;
  size_t pitch;
  int threads_per_block, block_limits[3], grid_limits[3], clock_rate;
  size_t constant_bytes;
  int major, minor;
};

struct PointerAttributes {
  int type, gpu;
};

enum CopyKind { kUpload = 1, kDownload = 2, kWithinDevice = 3, kInferred = 4 };

constexpr size_t kPoisonedUpTo = 16 << 20;  // Scratch is larger, and mostly never touched.

thread_local Launch configured;

int capability(int gpu) { return has_fault("old", gpu) ? 6 : 9; }

void require_own_stream(const Stream* stream) {
  if (!stream) misuse("work on the default stream is not ordered with FAISS's");
  if (stream->gpu != thread.gpu) misuse("a stream belongs to another GPU than the current one");
}

}  // namespace

extern "C" {

Meters* stand_in_meters() { return &machine().meters; }

// As if no GPU had been used. Earlier blocks stay valid.
void stand_in_reset() {
  const std::lock_guard lock(machine().mutex);
  for (auto& [address, block] : machine().blocks) block.metered = false;
  for (auto& kernels : machine().loaded_kernels) kernels.clear();
  machine().meters = {};
  machine().owner = 0;
  thread = {};
}

int cuCtxGetDevice(int* gpu) {
  if (machine().owner != getpid()) return kNotInitialized;
  *gpu = thread.gpu;
  return thread.has_context ? kSuccess : kNoContext;
}

int cuDeviceGetAttribute(int* value, int attribute, int gpu) {
  constexpr int kComputeMode = 20, kCapabilityMajor = 75, kExclusiveProcess = 3;
  if (machine().owner != getpid()) return kNotInitialized;
  if (attribute != kComputeMode && attribute != kCapabilityMajor) misuse("an unknown attribute");
  *value = attribute == kCapabilityMajor          ? capability(gpu)
           : fault("exclusive") || fault("taken") ? kExclusiveProcess
                                                  : 0;
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  if (machine().owner != getpid()) return kNotInitialized;
  std::swap(*mode, thread.capture_mode);
  return kSuccess;
}

int cudaGetDeviceCount(int* count) {
  *count = kGpus;
  return start_driver();
}

int cudaGetDevice(int* gpu) {
  *gpu = thread.gpu;
  return thread.has_context ? kSuccess : start_driver();
}

int cudaSetDevice(int gpu) { return make_current(gpu); }

int cudaGetDeviceProperties_v2(Properties* properties, int gpu) {
  *properties = {};
  properties->total_bytes = machine().meters.total_bytes;
  properties->shared_bytes_per_block = 48 << 10;
  properties->warp_size = 32;
  properties->threads_per_block = 1024;
  properties->grid_limits[0] = INT32_MAX;
  properties->grid_limits[1] = properties->grid_limits[2] = UINT16_MAX;
  properties->major = capability(gpu);
  return kSuccess;
}

int cudaGetLastError() { return std::exchange(thread.last_error, kSuccess); }

const char* cudaGetErrorString(int error) {
  if (error == kOutOfMemory) return "out of memory";
  if (error == kUnavailable) return "CUDA-capable device(s) is/are busy or unavailable";
  if (error == kNoKernelImage) return "no kernel image is available for execution on the device";
  return "the stand-in failed this call";
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = machine().meters.total_bytes;
  *free = free_bytes();
  return need_context();
}

int cudaMalloc(void** address, size_t bytes) {
  if (const int error = need_context()) return error;
  if (const int error = check_capture()) return error;
  if (bytes > free_bytes()) return fail(kOutOfMemory);
  // Nothing is reserved, so that a test can fill a GPU that is larger than the host, and still
  // fork.
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (*address == MAP_FAILED) return fail(kOutOfMemory);
  if (bytes <= kPoisonedUpTo) std::memset(*address, 0xFF, bytes);  // An unwritten row reads NaN.
  const std::lock_guard lock(machine().mutex);
  machine().blocks[static_cast<char*>(*address)] = {bytes, thread.gpu, true};
  machine().meters.used_bytes[thread.gpu] += bytes;
  return kSuccess;
}

int cudaFree(void* address) {
  if (const int error = need_context(); error || !address) return error;
  if (const int error = check_capture()) return error;
  const std::lock_guard lock(machine().mutex);
  const auto freed = machine().blocks.extract(static_cast<char*>(address));
  if (!freed) misuse("an address that was not allocated is freed");
  const Block& block = freed.mapped();
  if (block.metered) machine().meters.used_bytes[block.gpu] -= block.bytes;
  munmap(address, block.bytes);
  return kSuccess;
}

int cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return posix_memalign(address, 256, bytes) ? fail(kOutOfMemory) : kSuccess;
}

int cudaFreeHost(void* address) {
  std::free(address);
  return kSuccess;
}

int cudaPointerGetAttributes(PointerAttributes* attributes, const void* address) {
  constexpr int kUnregistered = 0, kDevice = 2;
  const int gpu = gpu_holding(address, 1);
  *attributes = {gpu < 0 ? kUnregistered : kDevice, gpu};
  return kSuccess;
}

int cudaMemcpyAsync(void* target, const void* source, size_t bytes, int kind, Stream* stream) {
  if (const int error = need_context()) return error;
  require_own_stream(stream);
  if (bytes == 0) return kSuccess;
  if (kind == kInferred) {
    kind = gpu_holding(source, 1) < 0   ? kUpload
           : gpu_holding(target, 1) < 0 ? kDownload
                                        : kWithinDevice;
  }
  if (kind != kUpload) require_on_gpu(source, bytes, "a copy's source");
  if (kind != kDownload) require_on_gpu(target, bytes, "a copy's target");
  Meters& meters = machine().meters;
  ++(kind == kUpload     ? meters.uploads
     : kind == kDownload ? meters.downloads
                         : meters.device_copies);
  if (kind == kUpload) meters.uploaded_bytes += bytes;
  std::memcpy(target, source, bytes);
  return kSuccess;
}

int cudaMemsetAsync(void* target, int byte, size_t bytes, Stream* stream) {
  require_own_stream(stream);
  if (bytes == 0) return kSuccess;
  require_on_gpu(target, bytes, "a filled range");
  std::memset(target, byte, bytes);
  return kSuccess;
}

int cudaStreamCreateWithFlags(Stream** stream, unsigned) {
  *stream = new Stream{thread.gpu};
  return need_context();
}

int cudaStreamDestroy(Stream* stream) {
  delete stream;
  return kSuccess;
}

int cudaStreamSynchronize(Stream*) {
  ++machine().meters.waits;
  if (const int error = check_capture()) return error;
  return need_context();
}

int cudaDeviceSynchronize() { return cudaStreamSynchronize(nullptr); }

// All work is done by the time it is queued, so events have nothing to wait for.
int cudaEventCreateWithFlags(void** event, unsigned) {
  *event = &machine();
  return kSuccess;
}
int cudaEventRecord(void*, Stream*) { return kSuccess; }
int cudaStreamWaitEvent(Stream*, void*, unsigned) { return kSuccess; }
int cudaEventDestroy(void*) { return kSuccess; }

// nvcc's generated code makes these calls, to list the kernels and to launch them.
void* __cudaRegisterFatBinary(void* binary) { return binary; }
void __cudaRegisterFatBinaryEnd(void*) {}
void __cudaUnregisterFatBinary(void*) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void*, const void* kernel, const char*, const char* name) {
  machine().kernel_names[kernel] = name;
}

int __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, Stream* stream) {
  configured = {grid, block, shared_bytes, stream};
  return kSuccess;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, Stream** stream) {
  *grid = configured.grid;
  *block = configured.block;
  *shared_bytes = configured.shared_bytes;
  *stream = configured.stream;
  return kSuccess;
}

int cudaLaunchKernel(const void* kernel, Dim3, Dim3, void** arguments, size_t, Stream* stream) {
  if (const int error = need_context()) return error;
  const DeviceTime timed;
  require_own_stream(stream);
  if (has_fault("no-kernels", thread.gpu)) return fail(kNoKernelImage);
  while (fault("compiling") && access(fault("compiling"), F_OK) == 0) usleep(10'000);
  const std::string& name = machine().kernel_names.at(kernel);
  if (!load_kernel(name)) return fail(kOutOfMemory);
  // Each search takes its queries' norms once.
  machine().meters.searches += name.find("l2NormRowMajor") != std::string::npos;
  run_kernel(name, {arguments});
  return kSuccess;
}

int cublasCreate_v2(void** handle) {
  *handle = &machine();
  return kSuccess;
}
int cublasDestroy_v2(void*) { return kSuccess; }
int cublasSetMathMode(void*, int) { return kSuccess; }
int cublasSetStream_v2(void*, Stream*) { return kSuccess; }

// Only the form that FAISS uses for row-major keys and queries: out = scale * queries x keys^T.
int cublasSgemmEx(void*, int transpose_keys, int transpose_queries, int num_keys, int num_queries,
                  int dim, const float* scale, const float* keys, int, int key_stride,
                  const float* queries, int, int query_stride, const float* keep, float* out, int,
                  int out_stride) {
  const DeviceTime timed;
  if (!transpose_keys || transpose_queries || *keep != 0) misuse("an unexpected matrix product");
  // cuBLAS picks a kernel by rules of its own. Here, each size up to a power of two has one.
  constexpr int kAllocationFailed = 3;
  std::string kernel = "product";
  for (const int size : {num_keys, num_queries, dim})
    kernel += " " + std::to_string(std::ilogb(size));
  if (!load_kernel(kernel)) return kAllocationFailed;
  require_on_gpu(keys, sizeof(float) * num_keys * key_stride, "a key");
  require_on_gpu(queries, sizeof(float) * num_queries * query_stride, "a query");
  for (int64_t query = 0; query < num_queries; ++query) {
    for (int64_t key = 0; key < num_keys; ++key) {
      out[query * out_stride + key] =
          *scale * dot(keys + key * key_stride, queries + query * query_stride, dim);
    }
  }
  return kSuccess;
}

}  // extern "C"

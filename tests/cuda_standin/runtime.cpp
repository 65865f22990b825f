// The calls of CUDA's runtime that torch and CuPy make. Any other reaches the real runtime,
// which finds no driver and fails.
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "machine.hpp"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

Mark& mark_of(cudaEvent_t event) { return *reinterpret_cast<Mark*>(event); }

cudaError_t wait_for(Mark mark, const std::string& what) {
  CHECK(machine().check_captures(mark.stream));
  machine().note("wait " + what);
  machine().run_to(mark);
  return cudaSuccess;
}

// torch's kernels are machine code for a GPU. torch_kernels.py replaces those that can run.
cudaError_t refuse_kernel() {
  LOCKED;
  machine().refused++;
  return result(cudaErrorNotSupported);
}

int unsupported() { return cudaErrorNotSupported; }

}  // namespace

cudaError_t result(cudaError_t error) { return error ? last_error = error : error; }

extern "C" {

// Errors and versions

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// torch asks for many of the driver's functions at once, and calls few.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  ENTER;
  *count = GPUS;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  ENTER;
  *gpu = current_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  ENTER;
  if (gpu < 0 || gpu >= GPUS) return result(cudaErrorInvalidDevice);
  current_gpu = gpu;
  machine().gpus[gpu].has_context = true;  // As from CUDA 12.
  return cudaSuccess;
}

static int capability() {
  const char* text = getenv("STANDIN_CAPABILITY");
  return text ? atoi(text) : 90;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  ENTER;
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  properties->major = capability() / 10;
  properties->minor = capability() % 10;
  properties->pciBusID = gpu;
  properties->totalGlobalMem = machine().gpus[gpu].capacity;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = 65535;
    properties->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  ENTER;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = capability() / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = capability() % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = 132; break;
    case cudaDevAttrMemoryPoolsSupported: *value = 1; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  ENTER;
  CHECK(machine().check_captures());
  machine().gpus[current_gpu].has_context = true;
  machine().note("wait device");
  machine().run_all(current_gpu);
  return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  ENTER;
  Gpu& gpu = machine().gpus[current_gpu];
  gpu.has_context = true;
  *total = gpu.capacity;
  *free = gpu.capacity - gpu.used;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  ENTER;
  CHECK(machine().check_captures());
  return result(machine().allocate(address, size, cudaMemoryTypeDevice));
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  ENTER;
  CHECK(machine().check_captures());
  return result(machine().allocate(address, size, cudaMemoryTypeHost));
}

cudaError_t cudaFree(void* address) {
  ENTER;
  return result(machine().release(address));
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  ENTER;
  Block block = machine().block_at(address);
  *attributes = {};
  attributes->type = block.type;
  attributes->device = block.gpu;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  ENTER;
  if (size) machine().copy(to, from, size, machine().stream(stream));
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  ENTER;
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  ENTER;
  machine().note("kernel memset");
  machine().enqueue(machine().stream(stream), [=] { memset(to, byte, size); });
  return cudaSuccess;
}

// Streams

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  ENTER;
  machine().gpus[current_gpu].has_context = true;
  machine().note("create stream");
  bool blocking = !(flags & cudaStreamNonBlocking);
  *stream = reinterpret_cast<cudaStream_t>(machine().new_stream(current_gpu, blocking));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }  // Its work is still to run.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ENTER;
  return wait_for(machine().end_of(machine().stream(stream)), "stream");
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ENTER;
  CHECK(machine().check_captures(machine().stream(stream)));
  machine().note("query stream");
  bool idle = machine().reached(machine().end_of(machine().stream(stream)));
  return idle ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  ENTER;
  Mark mark = mark_of(event);
  if (!machine().reached(mark)) {
    machine().enqueue(machine().stream(stream), [mark] { machine().run_to(mark); });
  }
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  ENTER;
  machine().gpus[current_gpu].has_context = true;
  *event = reinterpret_cast<cudaEvent_t>(new Mark);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &mark_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ENTER;
  mark_of(event) = machine().end_of(machine().stream(stream));
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER;
  CHECK(machine().check_captures(mark_of(event).stream));
  machine().note("query event");
  return machine().reached(mark_of(event)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER;
  return wait_for(mark_of(event), "event");
}

// Kernels: `kernel<<<...>>>()` compiles to the calls whose names start with underscores.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_kernel();
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return refuse_kernel(); }

}  // extern "C"

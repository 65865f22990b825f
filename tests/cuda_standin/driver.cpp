// The few calls of CUDA's driver and of NVML that torch and CuPy make.
#include <cuda.h>
#include <dlfcn.h>

#include "machine.hpp"

namespace {

// What cupy_kernels.py compiles for each kernel: it copies the arguments, and returns the job.
using Bind = void (*)(void** arguments, unsigned blocks, unsigned size, std::function<void()>* job);

// NVML's handle for a GPU is its address here.
Gpu& gpu_of(void* handle) { return *static_cast<Gpu*>(handle); }

constexpr int NVML_SUCCESS = 0, NVML_INVALID_ARGUMENT = 2;

// Then CUDA lists the GPUs in the other order than NVML does.
bool second_is_faster() { return getenv("STANDIN_SECOND_IS_FASTER"); }

// Then CUDA sees one instance of each GPU, which has a seventh of the memory that NVML sees.
bool mig_is_on() { return getenv("STANDIN_MIG"); }

}  // namespace

extern "C" {

CUresult cuInit(unsigned) {
  LOCKED;
  return machine().start() ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = driver_version();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult, const char** name) {
  *name = "CUDA_ERROR_NOT_SUPPORTED";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the stand-in for CUDA cannot do this";
  return CUDA_SUCCESS;
}

// NVRTC crashes if this is missing, but accepts a failure.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned* flags, int* active) {
  LOCKED;
  *flags = 0;
  *active = machine().gpus[gpu].has_context;
  return CUDA_SUCCESS;
}

#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice gpu) {
  if (gpu >= GPUS) return CUDA_ERROR_INVALID_DEVICE;
  for (char& byte : uuid->bytes) byte = second_is_faster() ? GPUS - 1 - gpu : gpu;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  LOCKED;
  Gpu& gpu = machine().gpus[current_gpu];
  *context = gpu.has_context ? reinterpret_cast<CUcontext>(&gpu) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* gpu) {
  *gpu = current_gpu;
  return CUDA_SUCCESS;
}

// A module's image is the path of a shared library, which is missing if it didn't compile.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(image), RTLD_NOW));
  if (*module) return CUDA_SUCCESS;
  LOCKED;
  machine().refused++;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }  // Its kernels may be still to run.

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = static_cast<CUfunction>(dlsym(module, (std::string("bind_") + name).c_str()));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned size,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  LOCKED;
  std::function<void()> job;
  reinterpret_cast<Bind>(function)(arguments, blocks, size, &job);
  machine().note("kernel cupy");
  machine().enqueue(machine().stream(stream), job);
  return CUDA_SUCCESS;
}

// NVML answers without starting CUDA, and however old the driver is.

int nvmlInit() { return NVML_SUCCESS; }

int nvmlInit_v2() { return NVML_SUCCESS; }

int nvmlShutdown() { return NVML_SUCCESS; }

int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cuDriverGetVersion(version); }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = GPUS;
  return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** handle) {
  if (index >= GPUS) return NVML_INVALID_ARGUMENT;
  *handle = &machine().gpus[index];
  return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** handle) {
  unsigned bus = GPUS;
  sscanf(id, "%*x:%x", &bus);
  return nvmlDeviceGetHandleByIndex_v2(bus, handle);
}

int nvmlInitWithFlags(unsigned) { return NVML_SUCCESS; }

// Each byte of a GPU's UUID is its number.
int nvmlDeviceGetUUID(void* handle, char* text, unsigned size) {
  std::string uuid = "GPU-0n0n0n0n-0n0n-0n0n-0n0n-0n0n0n0n0n0n";
  for (char& c : uuid) c = c == 'n' ? '0' + (&gpu_of(handle) - machine().gpus) : c;
  snprintf(text, size, "%s", uuid.c_str());
  return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, void** handle) {
  return nvmlDeviceGetHandleByIndex_v2(uuid[5] - '0', handle);
}

int nvmlDeviceGetName(void* handle, char* text, unsigned size) {
  snprintf(text, size, second_is_faster() && handle != machine().gpus ? "Fast" : "Stand-in");
  return NVML_SUCCESS;
}

// The fields are the total, the free and the used bytes.
int nvmlDeviceGetMemoryInfo(void* handle, unsigned long long fields[3]) {
  LOCKED;
  fields[0] = gpu_of(handle).capacity * (mig_is_on() ? 7 : 1);
  fields[2] = gpu_of(handle).used;
  fields[1] = fields[0] - fields[2];
  return NVML_SUCCESS;
}

int nvmlDeviceGetMigMode(void*, unsigned* current, unsigned* pending) {
  *current = *pending = mig_is_on();
  return NVML_SUCCESS;
}

// torch lists these in its out-of-memory message.
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return NVML_SUCCESS;
}

// torch requires that these exist.
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NVML_INVALID_ARGUMENT; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NVML_INVALID_ARGUMENT; }

}  // extern "C"

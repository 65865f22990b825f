// The driver's memory pools. Memory is freed when its stream gets there, and none is kept.
#include <cstdint>

#include "machine.hpp"

extern "C" {

cudaError_t cudaMallocAsync(void** address, size_t size, cudaStream_t) {
  ENTER;
  return result(machine().allocate(address, size, cudaMemoryTypeDevice));
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  ENTER;
  if (address) machine().enqueue(machine().stream(stream), [=] { machine().release_now(address); });
  return cudaSuccess;
}

// A pool's handle is the address of its GPU.
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int gpu) {
  ENTER;
  *pool = reinterpret_cast<cudaMemPool_t>(&machine().gpus[gpu]);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int gpu) {
  return cudaDeviceGetDefaultMemPool(pool, gpu);
}

// The libraries ask only for counts of bytes.
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr, void* value) {
  ENTER;
  *static_cast<uint64_t*>(value) = reinterpret_cast<Gpu*>(pool)->used;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc*, size_t) {
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }

}  // extern "C"

// Lets a host compiler build CuPy's kernels. Blocks run one after another, and the threads of
// a block take turns, from one `__syncthreads` to the next.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <tuple>
#include <vector>

#define __CUDACC_VER_MAJOR__ 13
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#undef __shared__
#define __shared__ alignas(16) static

using std::isfinite, std::isinf, std::isnan, std::signbit, std::max, std::min;

static dim3 blockIdx(0, 0, 0), threadIdx(0, 0, 0), blockDim, gridDim;

namespace standin {

constexpr size_t STACK = 16 << 10;
static ucontext_t scheduler, *threads;
static const std::function<void()>* body;
static unsigned running;

static void run_thread() {
  (*body)();
  running--;
}

// CuPy's own kernels use one axis, and every thread of a block meets every barrier.
static void run_grid(unsigned blocks, unsigned size, const std::function<void()>& kernel) {
  std::vector<ucontext_t> contexts(size);
  std::unique_ptr<char[]> stacks(new char[size * STACK]);
  threads = contexts.data(), body = &kernel, gridDim.x = blocks, blockDim.x = size;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (unsigned i = 0; i < size; i++) {
      getcontext(&threads[i]);
      threads[i].uc_stack = {&stacks[i * STACK], 0, STACK};
      threads[i].uc_link = &scheduler;
      makecontext(&threads[i], run_thread, 0);
    }
    for (running = size; running;) {
      for (threadIdx.x = 0; threadIdx.x < size; threadIdx.x++) {
        swapcontext(&scheduler, &threads[threadIdx.x]);
      }
    }
  }
}

// An argument's bytes, kept until the kernel runs.
template <class T>
struct Kept {
  alignas(T) char bytes[sizeof(T)];
  Kept(void* argument) { memcpy(bytes, argument, sizeof(T)); }
  const T& get() const { return *reinterpret_cast<const T*>(bytes); }
};

template <class... Ts, size_t... I>
std::function<void()> keep(void (*kernel)(Ts...), void** arguments, std::index_sequence<I...>) {
  return [kernel, kept = std::make_tuple(Kept<Ts>(arguments[I])...)] {
    kernel(std::get<I>(kept).get()...);
  };
}

template <class... Ts>
std::function<void()> launch(void (*kernel)(Ts...), void** arguments, unsigned blocks,
                             unsigned size) {
  auto bound = keep(kernel, arguments, std::index_sequence_for<Ts...>());
  return [=] { run_grid(blocks, size, bound); };
}

}  // namespace standin

static void __syncthreads() { swapcontext(&standin::threads[threadIdx.x], &standin::scheduler); }

// An elementwise kernel loops over whatever grid it is given, and one thread is the quickest.
#define BIND(kernel, elementwise)                                                              \
  extern "C" void bind_##kernel(void** arguments, unsigned blocks, unsigned size,              \
                                std::function<void()>* job) {                                  \
    *job = standin::launch(kernel, arguments, elementwise ? 1 : blocks, elementwise ? 1 : size); \
  }

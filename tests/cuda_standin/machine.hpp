// Two GPUs whose memory is the host's. runtime.cpp and driver.cpp give them CUDA's interface.
//
// Work that is put on a stream runs only when something waits for it. That is the latest that
// CUDA allows, so code which lacks a wait reads wrong values every time.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

constexpr int GPUS = 2;

// The jobs that a stream was given while it was captured. They run at each launch.
struct Graph {
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  unsigned long long id;
  bool spoiled = false;
  std::vector<std::function<void()>> jobs = {};
};

struct Stream {
  int gpu;
  // A blocking stream and its GPU's default stream wait for each other.
  bool blocking;
  std::deque<std::function<void()>> queue = {};
  size_t finished = 0;
  Graph* capture = nullptr;
};

// A point in a stream, which is reached when that many of its jobs have finished.
struct Mark {
  Stream* stream = nullptr;
  size_t jobs = 0;
};

struct Block {
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  int gpu = -2;
  size_t size = 0;
};

struct Gpu {
  size_t capacity = size_t(4) << 30;
  size_t used = 0;
  bool has_context = false;
  Stream* default_stream = nullptr;
};

class Machine {
 public:
  // Every entry point holds this for the whole of its call.
  std::recursive_mutex mutex;
  Gpu gpus[GPUS];
  // One line for each allocation, copy, kernel and wait of the host.
  std::string log;
  // How many kernels were launched that have no CPU form.
  int refused = 0;

  Machine();
  // Fails as CUDA does in the child of a process that has started it, and on an old driver.
  cudaError_t start();
  void note(const std::string& line);

  Stream* new_stream(int gpu, bool blocking);
  Stream* stream(cudaStream_t handle);
  void enqueue(Stream* stream, std::function<void()> job);
  Mark end_of(Stream* stream);
  bool reached(Mark mark);
  void run_to(Mark mark);
  void run_all(int gpu);
  // For a call that allocates, queries or waits: spoils the captures that forbid it, if any.
  cudaError_t check_captures(Stream* used = nullptr);

  cudaError_t allocate(void** address, size_t size, cudaMemoryType type);
  cudaError_t release(void* address);
  void release_now(void* address);
  Block block_at(const void* address);
  void copy(void* to, const void* from, size_t size, Stream* stream);

 private:
  int started_in = 0;
  std::vector<Stream*> streams;
  std::map<const char*, Block> blocks;
  std::vector<Mark> implied_by(Stream* stream);
};

// It is never destroyed, since libraries free memory while the process exits.
Machine& machine();
extern thread_local int current_gpu;
extern thread_local cudaStreamCaptureMode capture_mode;
// 13000 for CUDA 13.0, unless STANDIN_DRIVER_VERSION says otherwise.
int driver_version();

// Returns `error`, and keeps it for cudaGetLastError.
cudaError_t result(cudaError_t error);

#define LOCKED std::lock_guard<std::recursive_mutex> lock(machine().mutex)
#define CHECK(call) \
  if (cudaError_t error = (call)) return result(error)
#define ENTER \
  LOCKED;     \
  CHECK(machine().start())

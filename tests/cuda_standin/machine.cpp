#include "machine.hpp"

#include <unistd.h>

#include <cstdlib>
#include <cstring>

thread_local int current_gpu = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

namespace {

// Fresh memory holds this byte, so that reading it too early gives no likely value.
constexpr int GARBAGE = 0x5a;
// A larger upload from pageable memory waits for its stream first.
constexpr size_t LARGEST_ASYNC = 64 << 10;
constexpr size_t LONGEST_LOG = 1 << 24;

std::string name_of(Block block) {
  if (block.type == cudaMemoryTypeDevice) return "gpu";
  return block.type == cudaMemoryTypeHost ? "pinned" : "pageable";
}

}  // namespace

Machine& machine() {
  static Machine* only = new Machine;
  return *only;
}

int driver_version() {
  const char* text = getenv("STANDIN_DRIVER_VERSION");
  return text ? atoi(text) : CUDART_VERSION;
}

Machine::Machine() {
  for (int i = 0; i < GPUS; i++) gpus[i].default_stream = new_stream(i, false);
}

cudaError_t Machine::start() {
  if (driver_version() / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  if (!started_in) started_in = getpid();
  return started_in == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

void Machine::note(const std::string& line) {
  if (log.size() < LONGEST_LOG) log += line + "\n";
}

Stream* Machine::new_stream(int gpu, bool blocking) {
  streams.push_back(new Stream{gpu, blocking});
  return streams.back();
}

Stream* Machine::stream(cudaStream_t handle) {
  bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  Stream* found = is_default ? gpus[current_gpu].default_stream : reinterpret_cast<Stream*>(handle);
  gpus[found->gpu].has_context = true;
  return found;
}

// The unfinished work that `stream` waits for without being told to.
std::vector<Mark> Machine::implied_by(Stream* stream) {
  Stream* legacy = gpus[stream->gpu].default_stream;
  std::vector<Mark> marks;
  for (Stream* other : streams) {
    bool tied = stream == legacy ? other->blocking : stream->blocking && other == legacy;
    if (tied && other->gpu == stream->gpu && !other->queue.empty()) {
      marks.push_back({other, other->finished + other->queue.size()});
    }
  }
  return marks;
}

void Machine::enqueue(Stream* stream, std::function<void()> job) {
  if (stream->capture) {
    if (job) stream->capture->jobs.push_back(job);
    return;
  }
  for (Mark mark : implied_by(stream)) stream->queue.push_back([this, mark] { run_to(mark); });
  if (job) stream->queue.push_back(job);
}

Mark Machine::end_of(Stream* stream) {
  enqueue(stream, nullptr);
  return {stream, stream->finished + stream->queue.size()};
}

bool Machine::reached(Mark mark) { return !mark.stream || mark.stream->finished >= mark.jobs; }

void Machine::run_to(Mark mark) {
  while (!reached(mark)) {
    auto job = std::move(mark.stream->queue.front());
    mark.stream->queue.pop_front();
    job();
    mark.stream->finished++;
  }
}

void Machine::run_all(int gpu) {
  for (Stream* stream : streams) {
    if (stream->gpu == gpu) run_to({stream, stream->finished + stream->queue.size()});
  }
}

cudaError_t Machine::check_captures(Stream* used) {
  cudaError_t error = cudaSuccess;
  for (Stream* stream : streams) {
    Graph* graph = stream->capture;
    if (!graph) continue;
    bool own = graph->thread == std::this_thread::get_id();
    bool forbids = own ? graph->mode != cudaStreamCaptureModeRelaxed
                       : graph->mode == cudaStreamCaptureModeGlobal &&
                             capture_mode == cudaStreamCaptureModeGlobal;
    if (stream == used || (forbids && capture_mode != cudaStreamCaptureModeRelaxed)) {
      graph->spoiled = true;
      error = cudaErrorStreamCaptureUnsupported;
    }
  }
  return error;
}

cudaError_t Machine::allocate(void** address, size_t size, cudaMemoryType type) {
  Gpu& gpu = gpus[current_gpu];
  gpu.has_context = true;
  *address = nullptr;
  if (!size) return cudaSuccess;
  if (type == cudaMemoryTypeDevice && gpu.used + size > gpu.capacity) {
    return cudaErrorMemoryAllocation;
  }
  if (posix_memalign(address, 512, size)) return cudaErrorMemoryAllocation;
  if (type == cudaMemoryTypeDevice) gpu.used += size;
  memset(*address, GARBAGE, size);
  Block block = blocks[static_cast<char*>(*address)] = {type, current_gpu, size};
  note("allocate " + name_of(block) + " " + std::to_string(size));
  return cudaSuccess;
}

cudaError_t Machine::release(void* address) {
  if (!address) {  // Libraries free nothing in order to open a context.
    gpus[current_gpu].has_context = true;
    return cudaSuccess;
  }
  if (!blocks.count(static_cast<char*>(address))) return cudaErrorInvalidValue;
  note("wait free");
  for (int gpu = 0; gpu < GPUS; gpu++) run_all(gpu);
  release_now(address);
  return cudaSuccess;
}

void Machine::release_now(void* address) {
  auto found = blocks.find(static_cast<char*>(address));
  Block block = found->second;
  note("free " + name_of(block) + " " + std::to_string(block.size));
  if (block.type == cudaMemoryTypeDevice) gpus[block.gpu].used -= block.size;
  blocks.erase(found);
  memset(address, GARBAGE, block.size);
  free(address);
}

Block Machine::block_at(const void* address) {
  auto byte = static_cast<const char*>(address);
  auto found = blocks.upper_bound(byte);
  if (found == blocks.begin()) return {};
  --found;
  return byte < found->first + found->second.size ? found->second : Block{};
}

void Machine::copy(void* to, const void* from, size_t size, Stream* stream) {
  Block source = block_at(from), target = block_at(to);
  note("copy " + name_of(source) + ">" + name_of(target) + " " + std::to_string(size));
  if (source.type == cudaMemoryTypeUnregistered) {
    if (size > LARGEST_ASYNC && !reached(end_of(stream))) {
      note("wait pageable");
      run_to(end_of(stream));
    }
    // CUDA takes a pageable source in before it returns, and reads any other later.
    std::string taken(static_cast<const char*>(from), size);
    enqueue(stream, [to, taken = std::move(taken)] { taken.copy((char*)to, taken.size()); });
  } else {
    enqueue(stream, [=] { memmove(to, from, size); });
  }
  if (target.type == cudaMemoryTypeUnregistered) {
    note("wait pageable");
    run_to(end_of(stream));
  }
}

// What the tests ask of the stand-in, beyond CUDA's own interface. See __init__.py.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "machine.hpp"

extern "C" {

const char* standin_take_log() {
  LOCKED;
  static std::string taken;
  taken = std::exchange(machine().log, "");
  return taken.c_str();
}

int standin_take_refused() {
  LOCKED;
  return std::exchange(machine().refused, 0);
}

int standin_has_context(int gpu) {
  LOCKED;
  return machine().gpus[gpu].has_context;
}

// Leaves `room` bytes free on the GPU, and returns how many were free before.
size_t standin_set_room(int index, size_t room) {
  LOCKED;
  Gpu& gpu = machine().gpus[index];
  return std::exchange(gpu.capacity, gpu.used + room) - gpu.used;
}

// Makes the stream busy until something waits for it.
void standin_queue_compute(cudaStream_t stream) {
  LOCKED;
  machine().enqueue(machine().stream(stream), [] {});
}

// Lets the stream catch up, as a GPU may at any time. It is no wait of the host's.
void standin_catch_up(cudaStream_t stream) {
  LOCKED;
  machine().run_to(machine().end_of(machine().stream(stream)));
}

// Makes the function at `code` jump to `target`, in x86-64's `movabs rax, target; jmp rax`.
int standin_redirect(char* code, void* target) {
  char jump[] = "\x48\xb8........\xff\xe0";
  memcpy(jump + 2, &target, sizeof target);
  char* page = code - reinterpret_cast<size_t>(code) % getpagesize();
  size_t size = sizeof jump - 1;
  if (mprotect(page, code + size - page, PROT_READ | PROT_WRITE | PROT_EXEC)) return -1;
  memcpy(code, jump, size);
  return 0;
}

}  // extern "C"

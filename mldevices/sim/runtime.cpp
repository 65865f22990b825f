// What torch takes only from C++ before a tensor can be on "cuda" or "mps": a device guard,
// allocators, generators and hooks. start.py compiles it against the installed headers.
//
// A GPU's memory is a CPU storage that is counted. Work is done when it is queued. Only a copy to
// the host that nobody waits for is held back, until a wait covers it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <vector>
#include <mutex>

namespace {
using namespace c10;
using Lock = std::lock_guard<std::mutex>;

constexpr int MOST_GPUS = 16;
DeviceType kind = kCUDA;
// "CUDA", "HIP" or "MPS backend", with which its errors start.
auto& runtime = *new std::string;
DeviceIndex gpu_count = 0;
int64_t capacity = 0;
thread_local DeviceIndex current_gpu = 0;
thread_local std::array<StreamId, MOST_GPUS> current_streams{};

DeviceIndex checked(DeviceIndex gpu) {
  if (kind == kMPS) return 0;  // It ignores an index.
  TORCH_CHECK(gpu < gpu_count, runtime, " error: invalid device ordinal. There is no cuda:",
              int(gpu), "; mldevices sim --gpus N sets how many there are.");
  return gpu < 0 ? current_gpu : gpu;
}

// Copies to the host that are on their way. Their targets hold bytes of 0xFF, which is NaN or -1.

struct Copy {
  char* target;  // It is in pinned memory, which ends its copies before it is freed.
  std::vector<char> values;

  void deliver() {
    std::copy(values.begin(), values.end(), target);
    values = std::vector<char>();
  }
};
using Copies = std::set<std::shared_ptr<Copy>>;
// For each GPU and stream: the copies that are done once all its work so far is.
auto& behind = *new std::map<std::pair<DeviceIndex, StreamId>, Copies>;
auto& copies_lock = *new std::mutex;

Copies& copies_of(const Stream& stream) { return behind[{stream.device_index(), stream.id()}]; }

void deliver(Copies& copies) {
  for (const auto& copy : std::exchange(copies, {})) copy->deliver();
}

void deliver_within(const char* begin, const char* end) {
  Lock lock(copies_lock);
  for (auto& [stream, copies] : behind)
    std::erase_if(copies, [&](const auto& copy) {
      if (copy->target < end && begin < copy->target + copy->values.size()) copy->deliver();
      return copy->values.empty();
    });
}

struct EventState {
  double at;
  Copies copies;
};

// Devices, streams and events.

double milliseconds() {
  using namespace std::chrono;
  return duration<double, std::milli>(steady_clock::now().time_since_epoch()).count();
}

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kind; }
  DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  Device getDevice() const override { return {kind, current_gpu}; }
  void setDevice(Device device) const override { current_gpu = checked(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < gpu_count) current_gpu = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return {kind, std::exchange(current_gpu, checked(device.index()))};
  }

  static Stream stream(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(kind, checked(device.index())), id);
  }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[checked(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> last = 0;
    return stream(device, kind == kMPS ? 0 : ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    auto& id = current_streams[checked(next.device_index())];
    return stream(next.device(), std::exchange(id, next.id()));
  }
  // Whatever is asked about is done at once, so a query counts as a wait.
  bool queryStream(const Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeStream(const Stream& stream) const override {
    Lock lock(copies_lock);
    deliver(copies_of(stream));
  }
  void synchronizeDevice(const DeviceIndex gpu) const override {
    Lock lock(copies_lock);
    for (auto& [stream, copies] : behind)
      if (stream.first == checked(gpu)) deliver(copies);
  }

  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    Lock lock(copies_lock);
    if (!*event) *event = new EventState;
    *static_cast<EventState*>(*event) = {milliseconds(), copies_of(stream)};
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    delete static_cast<EventState*>(event);
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    return static_cast<EventState*>(end)->at - static_cast<EventState*>(start)->at;
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(copies_lock);
    if (auto* state = static_cast<EventState*>(event))
      copies_of(stream).insert(state->copies.begin(), state->copies.end());
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    Lock lock(copies_lock);
    if (event) deliver(static_cast<EventState*>(event)->copies);
  }
};

// Memory. The globals are never destroyed, since tensors may outlive them at exit.

struct Usage {
  CachingDeviceAllocator::DeviceStats stats;
  double fraction = 1;  // Of the capacity, this process may use so much.
  int64_t highest = 0;  // Unlike the peak in `stats`, this is never reset.

  auto figures() {
    return std::array{&stats.allocated_bytes[0], &stats.reserved_bytes[0], &stats.active_bytes[0]};
  }
  int64_t used() const { return stats.allocated_bytes[0].current; }
};
auto& usage = *new std::array<Usage, MOST_GPUS>;
auto& usage_lock = *new std::mutex;

// Metal refuses a larger one, whatever is free.
int64_t largest_buffer() { return std::max(capacity, int64_t(16) << 30); }

[[noreturn]] void refuse(int64_t size, DeviceIndex gpu) {
  using CachingAllocator::format_size;
  Usage& now = usage[gpu];
  now.stats.num_ooms++;
  TORCH_CHECK(kind != kMPS, "MPS backend out of memory (MPS allocated: ", format_size(now.used()),
              ", other allocations: ", format_size(0), ", max allowed: ",
              format_size(capacity * now.fraction), "). Tried to allocate ", format_size(size),
              " on private pool. Use PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper limit "
              "for memory allocations (may cause system failure).");
  C10_THROW_ERROR(OutOfMemoryError,
                  str(runtime, " out of memory. Tried to allocate ", format_size(size), ". GPU ",
                      int(gpu), " has a total capacity of ", format_size(capacity), " of which ",
                      format_size(capacity - now.used()), " is free."));
}

// What a GPU's storage points to.
struct Block {
  Storage host;
  DeviceIndex gpu;
  int64_t size;

  // `freed` bytes are about to be given back, as when a storage is resized.
  Block(Storage memory, DeviceIndex index, int64_t freed = 0)
      : host(std::move(memory)), gpu(index), size((host.nbytes() + 511) / 512 * 512) {
    Lock lock(usage_lock);
    Usage& now = usage[gpu];
    TORCH_CHECK(kind != kMPS || size <= largest_buffer(), "Invalid buffer size: ",
                CachingAllocator::format_size(size));
    bool is_limited = kind != kMPS || now.fraction != 0;
    if (is_limited && now.used() + size - freed > capacity * now.fraction) refuse(size, gpu);
    for (auto* figure : now.figures()) figure->increase(size);
    if (size) now.stats.allocation[0].increase(1);
    now.highest = std::max(now.highest, now.used());
  }
  ~Block() {
    Lock lock(usage_lock);
    for (auto* figure : usage[gpu].figures()) figure->decrease(size);
    if (size) usage[gpu].stats.allocation[0].decrease(1);
  }
  static void free(void* block) { delete static_cast<Block*>(block); }
  static Block* of(const Storage& storage) { return storage.data_ptr().cast_context<Block>(free); }
  DataPtr pointer() { return {host.mutable_data(), this, free, Device(kind, gpu)}; }
};

struct GpuAllocator final : DeviceAllocator {
  DataPtr allocate(size_t size) override {
    Storage host(Storage::use_byte_size_t(), size, GetCPUAllocator(), /*resizable=*/true);
    return (new Block(std::move(host), current_gpu))->pointer();
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex gpu) override {
    Lock lock(usage_lock);
    return usage[checked(gpu)].stats;
  }
  void resetAccumulatedStats(DeviceIndex gpu) override {
    Lock lock(usage_lock);
    for (auto* figure : usage[checked(gpu)].figures()) figure->reset_accumulated();
  }
  void resetPeakStats(DeviceIndex gpu) override {
    Lock lock(usage_lock);
    for (auto* figure : usage[checked(gpu)].figures()) figure->reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex gpu) override {
    Lock lock(usage_lock);
    return {capacity - usage[checked(gpu)].used(), capacity};
  }
};
auto& gpu_allocator = *new GpuAllocator;

auto& pinned_sizes = *new std::map<const char*, size_t>;
auto& pinned_lock = *new std::mutex;

struct PinnedAllocator final : Allocator {
  static void free(void* start) {
    Lock lock(pinned_lock);
    if (auto block = pinned_sizes.extract(static_cast<char*>(start)))
      deliver_within(block.key(), block.key() + block.mapped());
    free_cpu(start);
  }
  DataPtr allocate(size_t size) override {
    void* start = alloc_cpu(size);
    Lock lock(pinned_lock);
    if (start) pinned_sizes[static_cast<char*>(start)] = size;
    return {start, start, free, kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};
auto& pinned_allocator = *new PinnedAllocator;

// Random numbers. As on a real GPU, the state is a seed and an offset. native.py draws from them.
struct GpuGenerator final : GeneratorImpl {
  struct {
    uint64_t seed = default_rng_seed_val, offset = 0;
  } state;

  // With the CPU's key, a call on the host reaches the CPU's kernel, which refuses this device.
  explicit GpuGenerator(DeviceIndex gpu)
      : GeneratorImpl(Device(kind, gpu), DispatchKeySet(DispatchKey::CPU)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  void set_offset(uint64_t next) override {
    TORCH_CHECK(kind == kMPS || next % 4 == 0, "offset must be a multiple of 4");
    state.offset = next;
  }
  uint64_t get_offset() const override { return state.offset; }

  // Metal's state starts with seven counters.
  static int64_t lead() { return kind == kMPS ? 28 : 0; }
  intrusive_ptr<TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({lead() + 16}, kByte);
    auto* data = static_cast<char*>(bytes.mutable_data_ptr());
    std::memset(data, 0, lead());
    std::memcpy(data + lead(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    int64_t size = bytes.numel() - lead();
    TORCH_CHECK(size == 16 || (size == 8 && kind == kCUDA), "RNG state is wrong size");
    state.offset = 0;
    std::memcpy(&state, static_cast<const char*>(bytes.data()) + lead(), size);
  }
  GeneratorImpl* clone_impl() const override {
    auto* twin = new GpuGenerator(device_.index());
    twin->state = state;
    return twin;
  }
};
auto& default_generators = *new std::array<at::Generator, MOST_GPUS>;

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return gpu_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return gpu_count; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    Lock lock(pinned_lock);
    auto after = pinned_sizes.upper_bound(static_cast<const char*>(data));
    return after != pinned_sizes.begin() && data < (--after)->first + after->second;
  }
  const at::Generator& getDefaultGenerator(DeviceIndex gpu) const override {
    return default_generators[checked(gpu)];
  }
  at::Generator getNewGenerator(DeviceIndex gpu) const override {
    return at::make_generator<GpuGenerator>(kind == kMPS ? 0 : gpu);
  }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return gpu_count > 0; }
  int getNumGPUs() const override { return gpu_count; }
  DeviceIndex current_device() const override { return current_gpu; }
  void deviceSynchronize(DeviceIndex gpu) const override { Guard().synchronizeDevice(gpu); }
  std::string showConfig() const override { return "  - CUDA is simulated by mldevices\n"; }
  Allocator* getCUDADeviceAllocator() const override { return &gpu_allocator; }
};

struct MetalHooks final : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override {
    return std::pair(major, minor) <= std::pair(15u, 6u);
  }
  void deviceSynchronize() const override { Guard().synchronizeDevice(0); }
  void emptyCache() const override {}
  size_t getCurrentAllocatedMemory() const override { return usage[0].used(); }
  size_t getDriverAllocatedMemory() const override { return usage[0].used(); }
  size_t getRecommendedMaxMemory() const override { return capacity; }
  size_t getMaxBufferLength() const override { return largest_buffer(); }
  void setMemoryFraction(double fraction) const override { usage[0].fraction = fraction; }
  void profilerStartTrace(const std::string&, bool) const override {}
  void profilerStopTrace() const override {}
  Allocator* getMPSDeviceAllocator() const override { return &gpu_allocator; }
};

// A registry's functions take an argument in some versions of torch, and none in others.
template <class Made, class Registry, class Key>
void replace(Registry* registry, Key key) {
  registry->Register(key, [](auto...) { return std::make_unique<Made>(); }, REGISTRY_PREFERRED);
}

// DistributedDataParallel needs a timer for its logs, and a CUDA build's uses real events.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

// Make `tensor` a view of `storage` with the geometry of `like`.
void point(TensorImpl* tensor, Storage storage, const TensorImpl* like) {
  tensor->set_storage_keep_dtype(std::move(storage));
  tensor->set_sizes_and_strides(like->sizes(), like->strides(), like->storage_offset());
}

Storage on_gpu(Block* block) {
  return Storage(Storage::use_byte_size_t(), block->host.nbytes(), block->pointer(), &gpu_allocator,
                 /*resizable=*/true);
}

// No exception may cross into ctypes, so it gets the message of any.
template <class Work>
const char* reporting(Work work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}
}  // namespace

extern "C" {

// This must run before torch's Python module starts, which caches the hooks.
void install(const char* name, int gpus, int64_t bytes_each) {
  runtime = name;
  kind = runtime.starts_with("MPS") ? kMPS : kCUDA;
  gpu_count = std::min(gpus, MOST_GPUS);
  capacity = bytes_each;
  impl::registerDeviceGuard(kind, new Guard);
  SetAllocator(kind, &gpu_allocator, /*priority=*/1);
  if (kind == kCUDA) {
    replace<CudaHooks>(at::CUDAHooksRegistry(), "CUDAHooks");
    replace<NoTimer>(c10d::TimerRegistry(), kCUDA);
  } else {
    replace<MetalHooks>(at::MPSHooksRegistry(), "MPSHooks");
    replace<at::CUDAHooksInterface>(at::CUDAHooksRegistry(), "CUDAHooks");  // These say "no CUDA".
    default_generators[0] = at::make_generator<GpuGenerator>(0);
    default_generators[0].seed();
  }
}

void set_default_generator(int gpu, GeneratorImpl* generator) {
  default_generators[gpu] = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

// Take the values out of a dense, pinned tensor, until a wait covers the current stream of `gpu`.
const char* hold_back(TensorImpl* host, int gpu) {
  return reporting([&] {
    size_t size = host->numel() * host->itemsize();
    char* data = static_cast<char*>(host->mutable_data());
    auto copy = std::make_shared<Copy>(Copy{data, {data, data + size}});
    std::memset(data, 0xFF, size);
    Lock lock(copies_lock);
    copies_of(Guard().getStream(Device(kind, gpu))).insert(std::move(copy));
  });
}

// The GPU is to read or write `host`, which it does after the copies to it that were queued before.
void deliver_to(TensorImpl* host) {
  auto* begin = static_cast<const char*>(host->data());
  int64_t reach = 1;
  for (int64_t i = 0; i < host->dim(); i++) reach += (host->size(i) - 1) * host->stride(i);
  deliver_within(begin, begin + reach * host->itemsize());
}

void wait_for_current_stream(int gpu) {
  Guard().synchronizeStream(Guard().getStream(Device(kind, gpu)));
}

void set_fraction(int gpu, double fraction) { usage[gpu].fraction = fraction; }

double get_fraction(int gpu) { return usage[gpu].fraction; }

// Give a new, empty CPU tensor `size` bytes that the host provides only as they are touched.
const char* reserve(TensorImpl* blank, int64_t size) {
  return reporting([&] {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK(start != MAP_FAILED, runtime, " out of memory. The host can't map ", size, " bytes.");
    auto unmap = [size](void* start) { munmap(start, size); };
    DataPtr data = InefficientStdFunctionContext::makeDataPtr(start, unmap, kCPU);
    blank->set_storage_keep_dtype(Storage(Storage::use_byte_size_t(), size, std::move(data),
                                          GetCPUAllocator(), /*resizable=*/true));
  });
}

int64_t highest_use(int gpu) { return usage[gpu].highest; }

// Make a new, empty CPU tensor one on a GPU that takes over the memory of `host`.
const char* adopt(TensorImpl* blank, TensorImpl* host, int gpu) {
  return reporting([&] {
    Storage storage = on_gpu(new Block(host->storage(), checked(gpu)));
    blank->_change_backend_component_keys(storage.device());
    point(blank, std::move(storage), host);
  });
}

// Make a new, empty CPU tensor a view of the memory of `tensor`.
const char* expose(TensorImpl* blank, TensorImpl* tensor) {
  return reporting([&] {
    const Storage& storage = tensor->storage();
    if (Block* block = Block::of(storage)) return point(blank, block->host, tensor);
    DataPtr bare(storage.mutable_data(), kCPU);  // torch has wrapped a pointer.
    point(blank, Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(bare)), tensor);
  });
}

// Give `tensor` the memory and shape that a kernel has given to its exposed face.
const char* follow(TensorImpl* tensor, TensorImpl* host) {
  return reporting([&] {
    const Storage &storage = tensor->storage(), &memory = host->storage();
    if (storage.data() != memory.data() || storage.nbytes() != memory.nbytes()) {
      Block* old = Block::of(storage);
      DeviceIndex gpu = storage.device().index();
      if (!old || !old->host.is_alias_of(memory))
        return point(tensor, on_gpu(new Block(memory, gpu)), host);
      // The memory was resized, which its other views must see too.
      storage.set_data_ptr_noswap((new Block(memory, gpu, old->size))->pointer());
      storage.set_nbytes(memory.nbytes());
    }
    if (tensor->sizes() != host->sizes() || tensor->strides() != host->strides())
      tensor->set_sizes_and_strides(host->sizes(), host->strides(), host->storage_offset());
  });
}
}

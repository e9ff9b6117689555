// Registers a CUDA device in a CPU build of torch: two allocators over host memory, a device guard and the hooks.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using namespace c10;
using std::optional;

// Python reads and writes these through native.py. A process has one pool of memory, whichever GPU is current.
extern "C" {
int64_t allocated_bytes = 0, peak_bytes = 0, limit_bytes = INT64_MAX;
int64_t pinned_bytes = 0, pinned_limit_bytes = INT64_MAX;
int64_t gpu_count = 1, gpu_index = 0;
int64_t shapes_only = 0;
}

static thread_local int64_t stream_id = 0;
extern "C" int64_t get_stream() { return stream_id; }
extern "C" void set_stream(int64_t id) { stream_id = id; }

static Device current_gpu() { return Device(kCUDA, gpu_index); }

// Memory

using Blocks = std::map<const void*, size_t>;  // the size of each block, by its address
static std::mutex lock;
// These are never destroyed, since tensors are still being freed while the process exits.
static Blocks& device_blocks = *new Blocks;
static Blocks& pinned_blocks = *new Blocks;

static void* take(size_t size, Blocks& blocks, int64_t& total) {
  if (size == 0) return nullptr;
  size = (size + 511) / 512 * 512;  // as CUDA's caching allocator rounds
  void* block = aligned_alloc(512, size);
  TORCH_CHECK(block, "The host has no memory left for the simulated GPU.");
  if (!shapes_only) memset(block, 0xFF, size);  // NaN, so that a read of fresh memory shows
  std::lock_guard guard(lock);
  blocks[block] = size;
  total += size;
  peak_bytes = std::max(peak_bytes, allocated_bytes);
  return block;
}

static void give_back(void* block, Blocks& blocks, int64_t& total) {
  if (!block) return;
  std::lock_guard guard(lock);
  total -= blocks[block];
  blocks.erase(block);
  free(block);
}

static void free_device(void* block) { give_back(block, device_blocks, allocated_bytes); }
static void free_pinned(void* block) { give_back(block, pinned_blocks, pinned_bytes); }

struct DeviceMemory : DeviceAllocator {
  DataPtr allocate(size_t size) override {
    TORCH_CHECK_WITH(OutOfMemoryError, allocated_bytes + (int64_t)size <= limit_bytes,
                     "CUDA out of memory. Tried to allocate ", size, " bytes.");
    void* block = take(size, device_blocks, allocated_bytes);
    return {block, block, free_device, current_gpu()};
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return {}; }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { peak_bytes = allocated_bytes; }
};

struct PinnedMemory : at::HostAllocator {
  DataPtr allocate(size_t size) override {
    TORCH_CHECK(pinned_bytes + (int64_t)size <= pinned_limit_bytes, "CUDA error: out of memory");
    void* block = take(size, pinned_blocks, pinned_bytes);
    return {block, block, free_pinned, Device(kCPU)};
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
  bool record_event(void*, void*, Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

static auto* device_memory = new DeviceMemory;
static auto* pinned_memory = new PinnedMemory;

// The device. Autograd uses the guard to run each backward node on the stream of its forward pass.

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return current_gpu(); }
  Device getDevice() const override { return current_gpu(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  DeviceIndex deviceCount() const noexcept override { return gpu_count; }

  Stream getStream(Device) const override { return Stream(Stream::UNSAFE, current_gpu(), stream_id); }
  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, current_gpu()); }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(current_gpu());
    stream_id = stream.id();
    return before;
  }

  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return gpu_count; }
  int getNumGPUs() const override { return gpu_count; }
  DeviceIndex getCurrentDevice() const override { return gpu_index; }
  DeviceIndex current_device() const override { return gpu_index; }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return device_memory; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard guard(lock);
    auto above = pinned_blocks.upper_bound(address);
    if (above == pinned_blocks.begin()) return false;
    auto [start, size] = *std::prev(above);
    return (const char*)address < (const char*)start + size;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// The two operations that make a CUDA tensor. All the others are in kernels.py.

static at::Tensor empty(IntArrayRef size, optional<ScalarType> type, optional<Layout>, optional<Device>,
                        optional<bool> pin, optional<MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, device_memory, keys, dtype_or_default(type), format);
}

static at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> type, optional<Layout>,
                                optional<Device>, optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, device_memory, keys, dtype_or_default(type));
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  SetAllocator(kCUDA, device_memory);
  at::setHostAllocator(kCUDA, pinned_memory);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

// What a CPU build of torch lacks before it accepts `cuda` tensors: a device guard, the CUDA hooks and two allocators.
// Memory is the host's. It reads as zeros and takes no room until it is written, so 80 GB of it cost nothing.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

const Device GPU(c10::kCUDA, 0);
constexpr size_t GRANULE = 512;       // CUDA's caching allocator rounds each block up to this
constexpr size_t MAPPED = 64 * 1024;  // a block of this size or more gets its own pages

struct Usage {
  int64_t live = 0;
  int64_t peak = 0;
  int64_t limit = INT64_MAX;
};

template <bool on_device>
struct CountingAllocator final : c10::Allocator {
  static inline Usage usage;
  static inline auto& lock = *new std::mutex;  // never destroyed, since tensors outlive static objects
  static inline auto& blocks = *new std::map<const char*, size_t>;

  c10::DataPtr allocate(size_t bytes) override {
    const Device device = on_device ? GPU : Device(c10::kCPU);
    if (!bytes) return {nullptr, device};
    const size_t size = (bytes + GRANULE - 1) / GRANULE * GRANULE;
    std::lock_guard guard(lock);
    TORCH_CHECK_WITH(OutOfMemoryError, usage.live + int64_t(size) <= usage.limit,
                     "CUDA out of memory. Tried to allocate ", size, " bytes, with ", usage.live, " in use.");
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* data = size < MAPPED ? calloc(size, 1) : mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK(data && data != MAP_FAILED, "The host has no addresses left for the fake GPU");
    blocks[static_cast<char*>(data)] = size;
    usage.live += size;
    usage.peak = std::max(usage.peak, usage.live);
    return {data, data, release, device};
  }

  static void release(void* data) {
    std::lock_guard guard(lock);
    const size_t size = blocks.extract(static_cast<char*>(data)).mapped();
    usage.live -= size;
    size < MAPPED ? free(data) : void(munmap(data, size));
  }

  bool owns(const void* data) const {
    std::lock_guard guard(lock);
    const auto* address = static_cast<const char*>(data);
    auto next = blocks.upper_bound(address);
    return next != blocks.begin() && address < std::prev(next)->first + std::prev(next)->second;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

auto& device_memory = *new CountingAllocator<true>;
auto& pinned_memory = *new CountingAllocator<false>;

thread_local c10::StreamId current_stream = 0;
std::atomic<c10::StreamId> last_stream = 0;

Stream stream_of(c10::StreamId id) { return Stream(Stream::UNSAFE, GPU, id); }

// One device, on which all work is done at once.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return GPU; }
  Device exchangeDevice(Device) const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return stream_of(current_stream); }
  Stream getDefaultStream(Device) const override { return stream_of(0); }
  Stream getNewStream(Device, int) const override { return stream_of(++last_stream); }
  Stream exchangeStream(Stream next) const override { return stream_of(std::exchange(current_stream, next.id())); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  DeviceIndex current_device() const override { return 0; }
  bool isPinnedPtr(const void* data) const override { return pinned_memory.owns(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

}  // namespace

extern "C" {

void install() {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &device_memory);
  // torch made its one object of hooks when it was imported, and offers no way to replace it.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

Usage* device_usage() { return &device_memory.usage; }
Usage* pinned_usage() { return &pinned_memory.usage; }

// Turn a new meta tensor into one on the device. Returns false if there is no room for it.
bool place(c10::TensorImpl* tensor) try {
  tensor->set_storage_keep_dtype(c10::Storage({}, tensor->storage().nbytes(), &device_memory, true));
  tensor->_change_backend_component_keys(GPU);
  return true;
} catch (const c10::OutOfMemoryError&) {
  return false;
}

// Give a storage on the device a new size, without its contents. Returns false if there is no room for it.
bool resize(c10::StorageImpl* storage, size_t bytes) try {
  storage->set_data_ptr_noswap(device_memory.allocate(bytes));
  storage->set_nbytes(bytes);
  return true;
} catch (const c10::OutOfMemoryError&) {
  return false;
}
}

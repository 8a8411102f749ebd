#include "backends/cuda/memory.hpp"

#include <array>
#include <stdexcept>

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

/// The driver's attributes for an address. Fields start at zero, because the driver may write fewer
/// bytes than a field holds.
struct PointerAttributes {
  CUctx_st* context = nullptr;  ///< Null for pool memory and virtual-memory mappings.
  int memory_type = 0;          ///< 0 if the driver does not know the address.
  Address on_device = 0;
  std::uint64_t is_managed = 0;
  int ordinal = 0;
  Address range_start = 0;
  std::size_t range_size = 0;

  std::int64_t bytes_left_at(const void* address) const {
    return static_cast<std::int64_t>(range_start + range_size - as_address(address));
  }

  MemoryKind kind() const {
    if (is_managed != 0) return MemoryKind::Shared;
    return memory_type == kHostMemory ? MemoryKind::Host : MemoryKind::Device;
  }
};

// Without a current context, only the memory type and the device ordinal may be queried.
constexpr unsigned kAttributesWithoutContext = 2;
constexpr unsigned kAllAttributes = 7;

PointerAttributes query(const void* address, unsigned count = kAllAttributes) {
  PointerAttributes info;
  std::array<int, kAllAttributes> attributes = {
      kPointerMemoryType, kPointerDeviceOrdinal, kPointerContext,  kPointerOnDevice,
      kPointerIsManaged,  kPointerRangeStart,    kPointerRangeSize};
  std::array<void*, kAllAttributes> outputs = {
      &info.memory_type, &info.ordinal,    static_cast<void*>(&info.context),
      &info.on_device,   &info.is_managed, &info.range_start,
      &info.range_size};
  const int result = driver().cuPointerGetAttributes(count, attributes.data(), outputs.data(),
                                                     as_address(address));
  if (result != kSuccess) {
    fail<DeviceError>("cuda: looking up an address failed: ", driver().describe(result));
  }
  return info;
}

PointerAttributes query_known(const void* address, unsigned count = kAllAttributes) {
  const PointerAttributes info = query(address, count);
  if (info.memory_type == 0) {
    fail<std::invalid_argument>("address ", as_address(address), " is not CUDA device, managed or ",
                                "pinned memory; ordinary host memory belongs to device 'cpu'");
  }
  return info;
}

void check_extent(const PointerAttributes& info, const std::byte* address, std::int64_t nbytes) {
  // For mapped virtual memory, the reported range does not tell how much of it is backed, so the
  // last byte is queried instead.
  const bool fits = info.context != nullptr && info.on_device == as_address(address)
                        ? nbytes <= info.bytes_left_at(address)
                        : query(address + nbytes - 1).memory_type == info.memory_type;
  if (!fits) {
    fail<std::invalid_argument>(nbytes, " bytes at address ", as_address(address),
                                " run past the end of their CUDA allocation");
  }
}

Region describe(const Gpu& gpu, std::byte* address, MemoryKind kind) {
  if (kind == MemoryKind::Device) return {{.address = address, .residence = Residence::Device}};
  if (kind == MemoryKind::Host) return {{.address = address, .residence = Residence::Pinned}, true};
  // Without concurrent managed access, the host crashes if it touches managed memory while any
  // library's kernel is running.
  return {{.address = address, .residence = Residence::Shared},
          gpu.attribute(kConcurrentManagedAccess) != 0};
}

}  // namespace

void report_exhaustion(const Gpu& gpu, std::int64_t nbytes, MemoryKind kind) {
  std::string state;
  std::size_t available = 0;
  std::size_t total = 0;
  if (kind == MemoryKind::Device && driver().cuMemGetInfo_v2(&available, &total) == kSuccess) {
    state = concat(", with ", available, " of ", total, " free");
  }
  fail<OutOfMemoryError>(gpu.spec(), " is out of memory: cannot allocate ", nbytes,
                         " bytes of kind '", to_string(kind), "'", state,
                         "; drop buffers, or trim pools and other libraries' caches");
}

Region allocate(Gpu& gpu, std::int64_t nbytes, MemoryKind kind) {
  const Gpu::BesideCapture current(gpu);
  const auto size = static_cast<std::size_t>(nbytes);
  void* pointer = nullptr;
  int result = kSuccess;
  if (kind == MemoryKind::Host) {
    result = driver().cuMemHostAlloc(&pointer, size, kHostAllocPortable | kHostAllocDeviceMap);
  } else {
    Address address = 0;
    result = kind == MemoryKind::Device ? driver().cuMemAlloc_v2(&address, size)
                                        : driver().cuMemAllocManaged(&address, size, kAttachGlobal);
    pointer = reinterpret_cast<void*>(address);
  }
  if (result == kOutOfMemory) report_exhaustion(gpu, nbytes, kind);
  gpu.check(result, "allocating memory");

  std::shared_ptr<void> keeper(pointer, [&gpu, kind](void* start) {
    if (kind == MemoryKind::Host) {
      gpu.release(&DriverApi::cuMemFreeHost, start);
    } else {
      gpu.release(&DriverApi::cuMemFree_v2, as_address(start));
    }
  });
  Region region = describe(gpu, static_cast<std::byte*>(pointer), kind);
  region.keeper = std::move(keeper);
  return region;
}

AdoptedRegion adopt(Gpu& gpu, std::byte* address, std::int64_t nbytes) {
  const Gpu::Current current(gpu);
  const PointerAttributes info = query_known(address);
  const MemoryKind kind = info.kind();
  if (kind == MemoryKind::Device && info.ordinal != gpu.ordinal()) {
    fail<std::invalid_argument>("address ", as_address(address),
                                " is memory of cuda:", info.ordinal, ", not of ", gpu.spec());
  }
  check_extent(info, address, nbytes);

  Region region = describe(gpu, address, kind);
  // Transfers can access all of this memory. Kernels cannot access another context's device memory,
  // or registered host memory that the GPU sees at a different address.
  region.kernel_accessible = kind == MemoryKind::Device
                                 ? info.context == nullptr || info.context == gpu.context()
                                 : info.on_device == as_address(address);
  return {std::move(region), kind};
}

Pinning pinning_of(Gpu& gpu, const std::byte* address, std::int64_t nbytes) {
  const Gpu::Current current(gpu);
  const PointerAttributes info = query(address);
  if (info.kind() != MemoryKind::Host || nbytes > info.bytes_left_at(address)) return Pinning::None;
  return info.on_device == as_address(address) ? Pinning::ForKernels : Pinning::ForTransfers;
}

Gpu& owner_of(const void* address) {
  const std::vector<Gpu*>& all = gpus();
  const auto ordinal =
      static_cast<std::size_t>(query_known(address, kAttributesWithoutContext).ordinal);
  return *all[ordinal < all.size() ? ordinal : 0];
}

}  // namespace devferry::detail::cuda

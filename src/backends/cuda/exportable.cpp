// Memory from `cuMemCreate` belongs to no process. That of CUDA's other ways to share, IPC handles
// and exported pools, ends with the process that allocated it.

#include "backends/cuda/exportable.hpp"

#include <fcntl.h>

#include "backends/cuda/memory.hpp"

namespace devferry::detail::cuda {
namespace {

/// The driver's handle on an allocation. Descriptors and mappings hold the memory without it.
class ScopedHandle {
 public:
  explicit ScopedHandle(AllocationHandle handle) : handle_(handle) {}
  ScopedHandle(const ScopedHandle&) = delete;
  ScopedHandle& operator=(const ScopedHandle&) = delete;
  ~ScopedHandle() { driver().cuMemRelease(handle_); }

 private:
  AllocationHandle handle_;
};

class VirtualMemory final : public ExportableMemory {
 public:
  explicit VirtualMemory(Gpu& gpu)
      : gpu_(gpu), properties_{.location = {.ordinal = gpu.ordinal()}} {}

  DeviceIdentity identity() override {
    Uuid uuid;
    gpu_.check(driver().cuDeviceGetUuid_v2(&uuid, gpu_.device()), "querying the device");
    return uuid.bytes;
  }

  std::int64_t granularity() override {
    std::size_t nbytes = 0;
    gpu_.check(driver().cuMemGetAllocationGranularity(&nbytes, &properties_, kMinimumGranularity),
               "querying the device");
    return static_cast<std::int64_t>(nbytes);
  }

  Descriptor allocate(std::int64_t nbytes) override {
    const Gpu::BesideCapture current(gpu_);
    AllocationHandle handle = 0;
    const int result =
        driver().cuMemCreate(&handle, static_cast<std::size_t>(nbytes), &properties_, 0);
    if (result == kOutOfMemory) report_exhaustion(gpu_, nbytes, MemoryKind::Device);
    gpu_.check(result, "allocating shareable memory");
    const ScopedHandle scoped(handle);
    int number = -1;
    gpu_.check(driver().cuMemExportToShareableHandle(&number, handle, kHandleIsDescriptor, 0),
               "exporting shareable memory");
    fcntl(number, F_SETFD, FD_CLOEXEC);  // The driver does not promise it.
    return Descriptor(number);
  }

  std::shared_ptr<std::byte> map(int descriptor, std::int64_t nbytes, bool readonly) override {
    const Gpu::BesideCapture current(gpu_);
    const auto size = static_cast<std::size_t>(nbytes);
    AllocationHandle handle = 0;
    gpu_.check(
        driver().cuMemImportFromShareableHandle(
            &handle, reinterpret_cast<void*>(std::intptr_t{descriptor}), kHandleIsDescriptor),
        "importing shared memory");
    const ScopedHandle scoped(handle);

    Address start = 0;
    gpu_.check(driver().cuMemAddressReserve(&start, size, 0, 0, 0), "reserving addresses");
    auto* const pointer = reinterpret_cast<std::byte*>(start);
    const std::shared_ptr<std::byte> reserved(pointer, [&gpu = gpu_, start, size](std::byte*) {
      gpu.release(&DriverApi::cuMemAddressFree, start, size);
    });
    gpu_.check(driver().cuMemMap(start, size, 0, handle, 0), "mapping shared memory");
    std::shared_ptr<std::byte> mapped(
        pointer, [&gpu = gpu_, start, size, reserved = reserved](std::byte*) mutable {
          gpu.release(&DriverApi::cuMemUnmap, start, size);
          reserved = nullptr;
        });
    const AccessRule rule{properties_.location, readonly ? kAccessRead : kAccessReadWrite};
    gpu_.check(driver().cuMemSetAccess(start, size, &rule, 1), "mapping shared memory");
    return mapped;
  }

 private:
  Gpu& gpu_;
  const AllocationProperties properties_;
};

}  // namespace

std::unique_ptr<ExportableMemory> make_exportable_memory(Gpu& gpu) {
  if (gpu.attribute(kDescriptorHandles) == 0) return nullptr;
  return std::make_unique<VirtualMemory>(gpu);
}

}  // namespace devferry::detail::cuda

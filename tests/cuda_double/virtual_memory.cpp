// Allocations that are mapped by hand, and that processes share. Each is a file in memory whose
// name says which device it is on, so it lives as long as the real driver promises: until its last
// handle, descriptor and mapping are gone.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "driver.hpp"
#include "memory.hpp"

namespace cuda_double {
namespace {

constexpr std::size_t kGranularity = std::size_t{2} << 20;

struct Physical {
  Physical(Context& device, int file, std::size_t size) : device(device), file(file), size(size) {}
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical() { close(file); }

  Context& device;
  int file;
  std::size_t size;
};

using Physicals = Handles<void*, Physical>;

/// The size of each reservation, by its start.
struct Reservations : std::map<std::byte*, std::size_t> {};

std::string file_name(const Context& device) {
  return "cuda-double-" + std::to_string(serial_number(device));
}

Context& device_at(const CUmemLocation& location) {
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_INVALID_VALUE,
          "the double models only devices as locations");
  return primary_context(location.id);
}

Context& device_of_file(int file) {
  std::error_code error;
  const std::string target =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file), error);
  for (int ordinal = 0; ordinal < setting("DEVICES", 2); ++ordinal) {
    Context& device = primary_context(ordinal);
    if (target.starts_with("/memfd:" + file_name(device) + ' ')) return device;
  }
  throw Outcome{CUDA_ERROR_INVALID_VALUE, "not an exported allocation of a visible device"};
}

void require_descriptor_type(CUmemAllocationHandleType type) {
  if (setting("EXPORTABLE", 1) == 0) throw Outcome{CUDA_ERROR_NOT_SUPPORTED};
  require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_INVALID_VALUE,
          "the double models only allocations that are exported as descriptors");
}

void require_whole_granules(std::size_t size) {
  require(size > 0 && size % kGranularity == 0, CUDA_ERROR_INVALID_VALUE,
          "a size that is no multiple of the granularity");
}

CUmemGenericAllocationHandle add_handle(Context& device, int file, std::size_t size) {
  if (file < 0) throw Outcome{CUDA_ERROR_OPERATING_SYSTEM};
  ++counter("live_allocation_handles");
  return reinterpret_cast<CUmemGenericAllocationHandle>(
      immortal<Physicals>().add(std::make_shared<Physical>(device, file, size)));
}

const Physical& physical_of(CUmemGenericAllocationHandle handle) {
  return *immortal<Physicals>().get(reinterpret_cast<void*>(handle));
}

void require_reservation(CUdeviceptr address, std::size_t size) {
  const auto found = immortal<Reservations>().find(to_pointer(address));
  require(found != immortal<Reservations>().end() && found->second == size,
          CUDA_ERROR_INVALID_VALUE, "not one whole reservation");
  require(find_allocation(to_pointer(address)) == nullptr, CUDA_ERROR_INVALID_VALUE,
          "the addresses are mapped");
}

std::shared_ptr<Allocation> mapping_at(CUdeviceptr address, std::size_t size) {
  auto found = find_allocation(to_pointer(address));
  require(found != nullptr && found->origin() == Allocation::Origin::Mapped &&
              found->start() == to_pointer(address) && found->size() == size,
          CUDA_ERROR_INVALID_VALUE, "not one whole mapping");
  return found;
}

void* map_nothing(void* address, std::size_t size, int flags) {
  return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

}  // namespace
}  // namespace cuda_double

using namespace cuda_double;

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return enter(__func__, [&] {
    device_at(properties->location);
    *granularity = kGranularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return enter(__func__, [&] {
    Context& device = device_at(properties->location);
    require(flags == 0 && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED,
            CUDA_ERROR_INVALID_VALUE, "unknown flags or type");
    require_descriptor_type(properties->requestedHandleTypes);
    require_whole_granules(size);
    if (device.bytes_in_use + size > device_capacity()) throw Outcome{CUDA_ERROR_OUT_OF_MEMORY};
    const int file = memfd_create(file_name(device).c_str(), MFD_CLOEXEC);
    const std::string garbage(kGranularity, '\xCD');
    if (ftruncate(file, static_cast<off_t>(size)) != 0 ||
        pwrite(file, garbage.data(), garbage.size(), 0) < 0) {
      close(file);
      throw Outcome{CUDA_ERROR_OPERATING_SYSTEM};
    }
    *handle = add_handle(device, file, size);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return enter(__func__, [&] {
    immortal<Physicals>().remove(reinterpret_cast<void*>(handle));
    --counter("live_allocation_handles");
  });
}

// Programs that the process starts would inherit this descriptor, since nothing promises otherwise.
CUresult cuMemExportToShareableHandle(void* output, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return enter(__func__, [&] {
    require_descriptor_type(type);
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "flags must be 0");
    const int file = dup(physical_of(handle).file);
    if (file < 0) throw Outcome{CUDA_ERROR_OPERATING_SYSTEM};
    *static_cast<int*>(output) = file;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType type) {
  return enter(__func__, [&] {
    require_descriptor_type(type);
    const auto file = static_cast<int>(reinterpret_cast<std::intptr_t>(shareable));
    Context& device = device_of_file(file);
    struct stat status{};
    fstat(file, &status);
    *handle =
        add_handle(device, fcntl(file, F_DUPFD_CLOEXEC, 0), static_cast<size_t>(status.st_size));
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return enter(__func__, [&] {
    require(alignment == 0 && hint == 0 && flags == 0, CUDA_ERROR_INVALID_VALUE,
            "the double models no alignment, hint or flag");
    require_whole_granules(size);
    void* start = map_nothing(nullptr, size, 0);
    if (start == MAP_FAILED) throw Outcome{CUDA_ERROR_OUT_OF_MEMORY};
    immortal<Reservations>()[static_cast<std::byte*>(start)] = size;
    ++counter("live_reservations");
    *address = reinterpret_cast<CUdeviceptr>(start);
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return enter(__func__, [&] {
    require_reservation(address, size);
    immortal<Reservations>().erase(to_pointer(address));
    --counter("live_reservations");
    munmap(to_pointer(address), size);
  });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return enter(__func__, [&] {
    const Physical& physical = physical_of(handle);
    require(offset == 0 && flags == 0 && size == physical.size, CUDA_ERROR_INVALID_VALUE,
            "not one whole allocation");
    require_reservation(address, size);
    std::byte* start = to_pointer(address);
    if (mmap(start, size, PROT_NONE, MAP_SHARED | MAP_FIXED, physical.file, 0) == MAP_FAILED) {
      throw Outcome{CUDA_ERROR_OUT_OF_MEMORY};
    }
    admit(std::make_shared<Allocation>(physical.device, Allocation::Origin::Mapped, start, size));
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* rules,
                        size_t count) {
  return enter(__func__, [&] {
    const auto mapping = mapping_at(address, size);
    require(count == 1 && &device_at(rules->location) == &mapping->owner(),
            CUDA_ERROR_INVALID_VALUE, "the double models access by the memory's own device only");
    const bool may_write = rules->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    const bool may_read = may_write || rules->flags == CU_MEM_ACCESS_FLAGS_PROT_READ;
    mapping->set_access((may_read ? PROT_READ : 0) | (may_write ? PROT_WRITE : 0));
  });
}

// Like a free, this does not wait for pending work, which then finds its memory gone.
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return enter(__func__, [&] {
    forget(mapping_at(address, size));
    map_nothing(to_pointer(address), size, MAP_FIXED);
  });
}

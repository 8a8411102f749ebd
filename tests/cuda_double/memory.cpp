#include "memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "capture.hpp"
#include "streams.hpp"

namespace cuda_double {
namespace {

using Kind = Allocation::Kind;
using Allocations = std::map<const std::byte*, std::shared_ptr<Allocation>>;

constexpr std::size_t kAlignment = 256;
constexpr std::byte kMarginByte{0xA5};
constexpr std::byte kGarbageByte{0xCD};
/// How much of a new block is filled with garbage. This is enough to catch code that relies on
/// zeroed memory, without touching all of a huge block.
constexpr std::size_t kGarbageBytes = std::size_t{1} << 20;

std::size_t device_capacity() { return setting("MEMORY", std::int64_t{8} << 30); }

std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

std::byte* allocate(Kind kind, std::size_t size) {
  Context& context = current_context();
  refuse_if_unsafe();
  require(size > 0, CUDA_ERROR_INVALID_VALUE, "an allocation of zero bytes");
  const std::size_t room = device_capacity() - (kind == Kind::Device ? context.bytes_in_use : 0);
  if (size > room) throw Outcome{CUDA_ERROR_OUT_OF_MEMORY};
  auto allocation = std::make_shared<Allocation>(context, kind, size);
  if (kind == Kind::Device) context.bytes_in_use += size;
  ++counter("live_allocations");
  immortal<Allocations>().emplace(allocation->start(), allocation);
  return allocation->start();
}

void retire(Allocation& allocation) {
  if (allocation.kind() == Kind::Device) allocation.owner().bytes_in_use -= allocation.size();
  --counter("live_allocations");
  allocation.mark_freed();
}

/// Frees an allocation without waiting for pending work, because the real driver may wait but does
/// not promise to.
void release(const void* start, bool pinned) {
  current_context();
  count_host_wait();
  refuse_if_unsafe();
  const auto allocation = find_allocation(start);
  require(allocation != nullptr && allocation->start() == start, CUDA_ERROR_INVALID_VALUE,
          "not the start of a live allocation");
  require((allocation->kind() == Kind::Pinned) == pinned, CUDA_ERROR_INVALID_VALUE,
          "freed with the function for another kind of memory");
  retire(*allocation);
  immortal<Allocations>().erase(allocation->start());
}

template <class T>
void store(void* output, T value) {
  std::memcpy(output, static_cast<const void*>(&value), sizeof(T));
}

/// Writes one attribute of `address` to `output`. Most attributes are zero for pageable memory.
void query(CUpointer_attribute attribute, void* output, CUdeviceptr address) {
  const auto block = find_allocation(to_pointer(address));
  const bool known = block != nullptr;
  const auto type =
      known && block->kind() == Kind::Pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      store<const void*>(output, known ? &block->owner() : nullptr);
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      store<unsigned>(output, known ? static_cast<unsigned>(type) : 0U);
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      current_context();
      store<CUdeviceptr>(output, known ? address : 0);
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:  // The narrowest "boolean" that the driver might write.
      store<bool>(output, known && block->kind() == Kind::Managed);
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      store<int>(output, known ? block->owner().ordinal : CU_DEVICE_INVALID);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      store<const void*>(output, known ? block->start() : nullptr);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      store<std::size_t>(output, known ? block->size() : 0);
      break;
    default:
      throw Outcome{CUDA_ERROR_INVALID_VALUE, "the double does not model this attribute"};
  }
}

}  // namespace

Allocation::Allocation(Context& owner, Kind kind, std::size_t size)
    : owner_(&owner),
      kind_(kind),
      size_(size),
      page_bytes_(round_up(size + kAlignment, page_size())),
      // Without concurrent access, the host may touch managed memory only while no kernel of any
      // library is running. A library can never know that, so the memory is hidden.
      hidden_(kind == Kind::Device ||
              (kind == Kind::Managed && setting("CONCURRENT_MANAGED", 1) == 0)) {
  void* mapping = mmap(nullptr, page_bytes_ + (2 * page_size()), PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw Outcome{CUDA_ERROR_OUT_OF_MEMORY};
  pages_ = static_cast<std::byte*>(mapping) + page_size();
  start_ = pages_ + page_bytes_ - round_up(size, kAlignment);
  mprotect(pages_, page_bytes_, PROT_READ | PROT_WRITE);
  madvise(pages_, page_bytes_, MADV_HUGEPAGE);
  std::fill(pages_, start_, kMarginByte);
  std::fill_n(start_, std::min(size, kGarbageBytes), kGarbageByte);
  std::fill(start_ + size, pages_ + page_bytes_, kMarginByte);
  expose(pages_, page_bytes_, false);
}

Allocation::~Allocation() { munmap(pages_ - page_size(), page_bytes_ + (2 * page_size())); }

bool Allocation::is_reachable_from(const Context& context) const {
  return kind_ != Kind::Device || owner_ == &context ||
         std::ranges::count(context.peers, owner_) > 0;
}

void Allocation::expose(const std::byte* first, std::size_t count, bool exposed) const {
  if (!hidden_) return;
  const auto offset = static_cast<std::size_t>(first - pages_);
  const std::size_t begin = first == start_ ? 0 : offset / page_size() * page_size();
  mprotect(pages_ + begin, round_up(offset + count, page_size()) - begin,
           exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

bool Allocation::has_intact_margins() const {
  const auto intact = [](std::byte value) { return value == kMarginByte; };
  return std::all_of(pages_, start_, intact) &&
         std::all_of(start_ + size_, pages_ + page_bytes_, intact);
}

std::shared_ptr<Allocation> find_allocation(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto& allocations = immortal<Allocations>();
  const auto after = allocations.upper_bound(byte);
  if (after == allocations.begin()) return nullptr;
  const auto& candidate = std::prev(after)->second;
  return byte < candidate->start() + candidate->size() ? candidate : nullptr;
}

void free_memory_of(const Context& context) {
  std::erase_if(immortal<Allocations>(), [&](const auto& entry) {
    if (&entry.second->owner() == &context) retire(*entry.second);
    return entry.second->is_freed();
  });
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) {
  return enter(__func__,
               [&] { *address = reinterpret_cast<CUdeviceptr>(allocate(Kind::Device, size)); });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned int flags) {
  return enter(__func__, [&] {
    require(flags == CU_MEM_ATTACH_GLOBAL, CUDA_ERROR_INVALID_VALUE, "must attach globally");
    *address = reinterpret_cast<CUdeviceptr>(allocate(Kind::Managed, size));
  });
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned int flags) {
  return enter(__func__, [&] {
    require(flags <= (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
            CUDA_ERROR_INVALID_VALUE, "unknown flags");
    *address = allocate(Kind::Pinned, size);
  });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return enter(__func__, [&] { release(to_pointer(address), false); });
}

CUresult cuMemFreeHost(void* address) {
  return enter(__func__, [&] { release(address, true); });
}

CUresult cuDeviceTotalMem_v2(size_t* total, CUdevice /*device*/) {
  return enter(__func__, [&] { *total = device_capacity(); });
}

CUresult cuMemGetInfo_v2(size_t* available, size_t* total) {
  return enter(__func__, [&] {
    *total = device_capacity();
    *available = *total - current_context().bytes_in_use;
  });
}

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute* attributes, void** outputs,
                                CUdeviceptr address) {
  return enter(__func__, [&] {
    for (unsigned int i = 0; i < count; ++i) query(attributes[i], outputs[i], address);
  });
}

CUresult cuMemPrefetchAsync(CUdeviceptr address, size_t size, CUdevice target, CUstream handle) {
  return enter(__func__, [&] {
    const auto block = find_allocation(to_pointer(address));
    require(block != nullptr && block->kind() == Kind::Managed && size > 0 &&
                to_pointer(address) + size <= block->start() + block->size(),
            CUDA_ERROR_INVALID_VALUE, "only managed memory can be prefetched");
    require(setting("CONCURRENT_MANAGED", 1) != 0, CUDA_ERROR_INVALID_DEVICE,
            "prefetching needs concurrent managed access");
    const std::string place = target == CU_DEVICE_CPU ? "host" : std::to_string(target);
    submit(current_stream(handle), {block}, [place, size] {
      counter("bytes_prefetched_to_" + place) += static_cast<std::int64_t>(size);
    });
  });
}

#include "memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "capture.hpp"
#include "streams.hpp"

namespace cuda_double {
namespace {

using Kind = Allocation::Kind;
using Origin = Allocation::Origin;
using State = Allocation::State;
using Allocations = std::map<const std::byte*, std::shared_ptr<Allocation>>;

constexpr std::size_t kAlignment = 256;
constexpr std::byte kMarginByte{0xA5};
constexpr std::byte kGarbageByte{0xCD};
/// How much of a new block is filled with garbage. This is enough to catch code that relies on
/// zeroed memory, without touching all of a huge block.
constexpr std::size_t kGarbageBytes = std::size_t{1} << 20;

std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

std::byte* allocate(Kind kind, std::size_t size, Origin origin = Origin::Allocated) {
  Context& context = current_context();
  if (origin != Origin::StreamOrdered) refuse_if_unsafe();
  require(size > 0, CUDA_ERROR_INVALID_VALUE, "an allocation of zero bytes");
  const std::size_t room = device_capacity() - (kind == Kind::Device ? context.bytes_in_use : 0);
  if (size > room) throw Outcome{CUDA_ERROR_OUT_OF_MEMORY};
  return admit(std::make_shared<Allocation>(context, kind, size, origin));
}

void retire(Allocation& allocation) {
  if (allocation.kind() == Kind::Device) allocation.owner().bytes_in_use -= allocation.size();
  --counter("live_allocations");
  allocation.set_state(State::Freed);
}

std::shared_ptr<Allocation> to_be_freed(const void* start, bool pinned) {
  auto allocation = find_allocation(start);
  require(allocation != nullptr && allocation->start() == start, CUDA_ERROR_INVALID_VALUE,
          "not the start of a live allocation");
  require((allocation->kind() == Kind::Pinned) == pinned &&
              allocation->origin() != Origin::Registered && allocation->origin() != Origin::Mapped,
          CUDA_ERROR_INVALID_VALUE, "freed with the function for another kind of memory");
  return allocation;
}

/// Frees an allocation without waiting for pending work, because the real driver may wait but does
/// not promise to.
void release(const void* start, bool pinned) {
  current_context();
  const auto allocation = to_be_freed(start, pinned);
  if (allocation->origin() != Origin::StreamOrdered) count_host_wait();
  refuse_if_unsafe();
  forget(allocation);
}

std::shared_ptr<Stream> allocating_stream(CUstream handle) {
  auto stream = current_stream(handle);
  refuse_if_captured(stream->captured, CUDA_ERROR_NOT_SUPPORTED,
                     "the double does not model allocations in a capture");
  refuse_implicit_capture(*stream);
  return stream;
}

bool overlaps_an_allocation(const std::byte* start, std::size_t size) {
  const auto next = immortal<Allocations>().lower_bound(start);
  return find_allocation(start) != nullptr ||
         (next != immortal<Allocations>().end() && next->first < start + size);
}

}  // namespace

Allocation::Allocation(Context& owner, Kind kind, std::size_t size, Origin origin)
    : owner_(&owner),
      kind_(kind),
      origin_(origin),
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

Allocation::Allocation(Context& owner, Origin origin, std::byte* start, std::size_t size)
    : owner_(&owner),
      kind_(origin == Origin::Mapped ? Kind::Device : Kind::Pinned),
      origin_(origin),
      size_(size),
      page_bytes_(size),
      pages_(start),
      start_(start),
      hidden_(origin == Origin::Mapped),
      access_(origin == Origin::Mapped ? PROT_NONE : PROT_READ | PROT_WRITE) {}

Allocation::~Allocation() {
  if (origin_ == Origin::Registered || origin_ == Origin::Mapped) return;
  munmap(pages_ - page_size(), page_bytes_ + (2 * page_size()));
}

bool Allocation::is_reachable_from(const Context& context) const {
  // Enabling peer access does not cover mappings.
  if (origin_ == Origin::Mapped) return owner_ == &context && access_ != PROT_NONE;
  return kind_ != Kind::Device || owner_ == &context ||
         std::ranges::count(context.peers, owner_) > 0;
}

void Allocation::expose(const std::byte* first, std::size_t count, bool exposed) const {
  if (!hidden_) return;
  const auto offset = static_cast<std::size_t>(first - pages_);
  const std::size_t begin = first == start_ ? 0 : offset / page_size() * page_size();
  mprotect(pages_ + begin, round_up(offset + count, page_size()) - begin,
           exposed ? access_ : PROT_NONE);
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

std::byte* admit(const std::shared_ptr<Allocation>& allocation) {
  if (allocation->kind() == Kind::Device) allocation->owner().bytes_in_use += allocation->size();
  ++counter("live_allocations");
  immortal<Allocations>().emplace(allocation->start(), allocation);
  return allocation->start();
}

void forget(const std::shared_ptr<Allocation>& allocation) {
  retire(*allocation);
  immortal<Allocations>().erase(allocation->start());
}

std::size_t device_capacity() { return setting("MEMORY", std::int64_t{8} << 30); }

void free_memory_of(const Context& context) {
  std::erase_if(immortal<Allocations>(), [&](const auto& entry) {
    if (&entry.second->owner() == &context) retire(*entry.second);
    return entry.second->state() == State::Freed;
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

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream handle) {
  return enter(__func__, [&] {
    const auto stream = allocating_stream(handle);
    const auto block = find_allocation(allocate(Kind::Device, size, Origin::StreamOrdered));
    block->set_state(State::Promised);
    submit(stream, {}, [block] {
      if (block->state() == State::Promised) block->set_state(State::Live);
    });
    *address = reinterpret_cast<CUdeviceptr>(block->start());
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  return enter(__func__, [&] {
    const auto stream = allocating_stream(handle);
    const auto block = to_be_freed(to_pointer(address), false);
    submit(stream, {block}, [block] { forget(block); });
  });
}

CUresult cuMemHostRegister_v2(void* address, size_t size, unsigned int flags) {
  return enter(__func__, [&] {
    Context& context = current_context();
    refuse_if_unsafe();
    require(flags <= (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
            CUDA_ERROR_INVALID_VALUE, "unknown flags");
    require(address != nullptr && size > 0, CUDA_ERROR_INVALID_VALUE, "an empty range");
    auto* start = static_cast<std::byte*>(address);
    if (overlaps_an_allocation(start, size))
      throw Outcome{CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED};
    admit(std::make_shared<Allocation>(context, Origin::Registered, start, size));
  });
}

CUresult cuMemHostUnregister(void* address) {
  return enter(__func__, [&] {
    current_context();
    count_host_wait();
    refuse_if_unsafe();
    const auto block = find_allocation(address);
    require(block != nullptr && block->origin() == Origin::Registered && block->start() == address,
            CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "not the start of a registered range");
    forget(block);
  });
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

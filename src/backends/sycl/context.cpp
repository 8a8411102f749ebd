#include "backends/sycl/context.hpp"

#include <limits>
#include <stdexcept>
#include <utility>

#include "backends/opencl/dialect.hpp"
#include "backends/sycl/extent.hpp"
#include "backends/sycl/program.hpp"
#include "backends/sycl/stream.hpp"
#include "devferry/error.hpp"
#include "runtime/forced_discrete.hpp"
#include "support/text.hpp"

namespace devferry::detail::sycl {
namespace {

// The largest alignment that every OpenCL device accepts for unified shared memory.
constexpr std::int64_t kAlignment = 128;

Region region_at(void* address, MemoryKind kind) {
  Residence residence = Residence::Device;
  if (kind != MemoryKind::Device) {
    residence = kind == MemoryKind::Shared ? Residence::Shared : Residence::Pinned;
  }
  return {.start = {.address = static_cast<std::byte*>(address), .residence = residence},
          .host_accessible = kind != MemoryKind::Device};
}

}  // namespace

SyclContext::SyclContext(DeviceHandle device, int index, int position, ContextHandle imported)
    : device_(std::move(device)), position_(position), context_(std::move(imported)) {
  DeviceRef native = device_.get();
  info_.backend = "sycl";
  info_.index = index;
  info_.name =
      own(api().DPCTLDevice_GetName(native), api().DPCTLCString_Delete, "naming a device").get();
  info_.is_gpu = api().DPCTLDevice_IsGPU(native);
  info_.kinds = {MemoryKind::Device};
  if (api().DPCTLDevice_HasAspect(native, kSharedAllocations)) {
    info_.kinds.push_back(MemoryKind::Shared);
  }
  if (api().DPCTLDevice_HasAspect(native, kHostAllocations))
    info_.kinds.push_back(MemoryKind::Host);
  info_.max_allocation = static_cast<std::int64_t>(api().DPCTLDevice_GetMaxMemAllocSize(native));
  info_.alignment = kAlignment;
  info_.shares_host_memory =
      api().DPCTLDevice_IsCPU(native) && !is_forced_discrete("DEVFERRY_SYCL_DISCRETE", index);
  info_.stages_pageable = info_.is_gpu;
  if (info_.is_gpu) info_.wide_row = kWideRowOverBus;
  if (api().DPCTLDevice_GetBackend(native) == kOpenClBackend &&
      api().DPCTLRawKernelArg_Available()) {
    info_.dialect = &opencl::kDialect;
  }
  info_.max_grid.fill(std::numeric_limits<std::int32_t>::max());
  const auto block = own(api().DPCTLDevice_GetMaxWorkItemSizes3d(native),
                         api().DPCTLSize_t_Array_Delete, "reading a device's limits");
  for (std::size_t i = 0; i < info_.max_block.size(); ++i) {
    info_.max_block[i] = static_cast<std::int64_t>(block.get()[2 - i]);
  }
}

ContextHandle SyclContext::context() {
  const std::scoped_lock lock(context_mutex_);
  if (!context_) {
    context_ = own(api().DPCTLDeviceMgr_GetCachedContext(device()), api().DPCTLContext_Delete,
                   "getting the default context");
  }
  return context_;
}

QueueHandle SyclContext::create_queue() {
  return own(api().DPCTLQueue_Create(context().get(), device(), nullptr, kInOrder),
             api().DPCTLQueue_Delete, "creating a queue");
}

QueueRef SyclContext::idle_queue() {
  const std::scoped_lock lock(queue_mutex_);
  if (!idle_queue_) idle_queue_ = create_queue();
  return idle_queue_.get();
}

std::byte* SyclContext::placeholder(MemoryKind kind) {
  const std::scoped_lock lock(placeholders_mutex_);
  Region& region = placeholders_[kind];
  if (!region.keeper) region = allocate(kAlignment, kind);
  return region.start.address;
}

Region SyclContext::allocate(std::int64_t nbytes, MemoryKind kind) {
  auto* allocator = api().DPCTLaligned_alloc_device;
  if (kind == MemoryKind::Shared) allocator = api().DPCTLaligned_alloc_shared;
  if (kind == MemoryKind::Host) allocator = api().DPCTLaligned_alloc_host;
  UsmRef address = allocator(kAlignment, static_cast<Size>(nbytes), idle_queue());
  if (address == nullptr) {
    fail<OutOfMemoryError>("SYCL could not allocate ", nbytes, " bytes of '", to_string(kind),
                           "' memory on sycl:", info_.index);
  }
  Region region = region_at(address, kind);
  region.keeper = std::shared_ptr<DPCTLOpaqueSyclUSM>(address, [owner = context()](UsmRef freed) {
    if (is_runtime_usable()) api().DPCTLfree_with_context(freed, owner.get());
  });
  return region;
}

AdoptedRegion SyclContext::adopt(std::byte* address, std::int64_t nbytes) {
  const ContextHandle owner = context();
  auto* first = reinterpret_cast<UsmRef>(address);
  const Enum type = api().DPCTLUSM_GetPointerType(first, owner.get());
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  // If the driver cannot report where the allocation ends, the best available check is that the
  // last byte has the same pointer type as the first.
  const std::optional<std::int64_t> room =
      type != kUsmUnknown ? bytes_left_at(address, owner.get(), device()) : std::nullopt;
  auto* last = reinterpret_cast<UsmRef>(address + nbytes - 1);
  if (room ? nbytes > *room : api().DPCTLUSM_GetPointerType(last, owner.get()) != type) {
    fail<std::invalid_argument>(nbytes, " bytes at address ", number,
                                " reach outside their SYCL allocation");
  }
  if (type == kUsmUnknown) {
    fail<std::invalid_argument>("address ", number, " is not unified shared memory of this ",
                                "context of sycl:", info_.index);
  }
  MemoryKind kind = type == kUsmShared ? MemoryKind::Shared : MemoryKind::Host;
  if (type == kUsmDevice) {
    kind = MemoryKind::Device;
    const DeviceHandle holder = own(api().DPCTLUSM_GetPointerDevice(first, owner.get()),
                                    api().DPCTLDevice_Delete, "finding a pointer's device");
    if (!api().DPCTLDevice_AreEq(holder.get(), device())) {
      fail<std::invalid_argument>("address ", number,
                                  " is on another device than sycl:", info_.index);
    }
  }
  return {region_at(address, kind), kind};
}

std::unique_ptr<Stream> SyclContext::create_stream() {
  return wrap_queue(context(), create_queue(), false);
}

// A CPU's kernels run in this process, so the addresses that they use are the host's.
std::shared_ptr<std::byte> SyclContext::map(Stream& /*stream*/, Location start,
                                            std::int64_t /*nbytes*/, bool /*writable*/) {
  return {std::shared_ptr<void>(), start.address};
}

Region SyclContext::use_host_memory(HostPages pages) {
  Region region = region_at(pages.start, pages.kind);
  region.keeper = std::move(pages.keeper);
  return region;
}

std::string SyclContext::compile(const std::string& source, std::span<const std::string> options) {
  return pack_source(source, options);
}

std::shared_ptr<Program> SyclContext::load(const std::string& binary) {
  return build_program(context().get(), device(), info_.name, binary);
}

}  // namespace devferry::detail::sycl

#include "backends/opencl/context.hpp"

#include <array>
#include <limits>
#include <stdexcept>
#include <utility>

#include "backends/opencl/dialect.hpp"
#include "backends/opencl/program.hpp"
#include "backends/opencl/query.hpp"
#include "backends/opencl/stream.hpp"
#include "devferry/error.hpp"
#include "hostcopy/pages.hpp"
#include "runtime/forced_discrete.hpp"
#include "support/arithmetic.hpp"
#include "support/keep.hpp"

namespace devferry::detail::opencl {
namespace {

// The minimum alignment that every full-profile device guarantees.
constexpr std::int64_t kAlignment = 128;

// Discrete GPUs allocate on first use, which is too late for a pool to trim its cache and retry.
// For buffers of at least this size, it is worth a round trip to the device to detect a failed
// allocation at once.
constexpr std::int64_t kMinBytesToCommit = kMiB;

// On devices that share host memory, buffers of at least this size are backed by devferry's own
// huge pages, which then save more in page faults than they cost.
constexpr std::int64_t kMinBytesForHugePages = 4 * kMiB;

/// Queries a device property. Returns 0 if the device does not support the query, which depends on
/// its OpenCL version.
template <class Value>
Value optional_property(DeviceId device, Uint key) {
  Value value = 0;
  const Status status = api().clGetDeviceInfo(device, key, sizeof(value), &value, nullptr);
  return status == kSuccess ? value : 0;
}

/// The region has the pages' address beside its handle, so that it is known to be the same memory
/// as any other view of them.
Region region_over_host(const std::shared_ptr<_cl_mem>& buffer, std::byte* address,
                        MemoryKind kind) {
  const Residence residence = kind == MemoryKind::Device ? Residence::Device : Residence::Shared;
  return {.start = {buffer.get(), 0, address, residence},
          .host_accessible = kind != MemoryKind::Device,
          .keeper = buffer};
}

}  // namespace

OpenClContext::OpenClContext(DeviceId device, int index, std::shared_ptr<_cl_context> imported)
    : device_(device),
      has_compiler_(optional_property<Uint>(device, kDeviceCompilerAvailable) != 0),
      context_(std::move(imported)) {
  const auto get = api().clGetDeviceInfo;
  // A discrete device has no mapping, no host pointers, and coarse-grained SVM only.
  const bool discrete = is_forced_discrete("DEVFERRY_OPENCL_DISCRETE", index);
  const Flags svm =
      api().clSVMAlloc != nullptr ? optional_property<Flags>(device, kDeviceSvmCapabilities) : 0;
  has_fine_svm_ = (svm & kSvmFineGrain) != 0 && !discrete;

  info_.backend = "opencl";
  info_.index = index;
  info_.name = query_text(get, device, kDeviceName);
  info_.is_gpu = (query<Flags>(get, device, kDeviceType) & kDeviceTypeGpu) != 0;
  info_.kinds = {MemoryKind::Device};
  if ((svm & kSvmCoarseGrain) != 0) info_.kinds.push_back(MemoryKind::Shared);
  info_.kinds.push_back(MemoryKind::Host);
  info_.max_allocation =
      static_cast<std::int64_t>(query<Flags>(get, device, kDeviceMaxMemAllocSize));
  info_.alignment = kAlignment;
  info_.shares_host_memory =
      optional_property<Uint>(device, kDeviceHostUnifiedMemory) != 0 && !discrete;
  info_.stages_pageable = !info_.shares_host_memory;
  if (!info_.shares_host_memory) info_.wide_row = kWideRowOverBus;
  info_.dialect = &kDialect;
  info_.compiles_at_launch =
      query_text(get, device, kDeviceVersion).find("PoCL") != std::string::npos;
  info_.max_grid.fill(std::numeric_limits<std::int32_t>::max());
  const auto block = query_list<Size>(get, device, kDeviceMaxWorkItemSizes);
  for (std::size_t i = 0; i < info_.max_block.size(); ++i) {
    info_.max_block[i] = i < block.size() ? static_cast<std::int64_t>(block[i]) : 1;
  }
}

bool OpenClContext::uses(ContextId context) {
  const std::scoped_lock lock(mutex_);
  return context_.get() == context;
}

std::shared_ptr<_cl_context> OpenClContext::context() {
  const std::scoped_lock lock(mutex_);
  if (!context_) {
    auto* platform = query<PlatformId>(api().clGetDeviceInfo, device_, kDevicePlatform);
    const std::array<std::intptr_t, 3> properties{kContextPlatform,
                                                  reinterpret_cast<std::intptr_t>(platform), 0};
    Status status = kSuccess;
    ContextId created =
        api().clCreateContext(properties.data(), 1, &device_, nullptr, nullptr, &status);
    check(status, "clCreateContext");
    context_ = own(created, api().clReleaseContext);
  }
  return context_;
}

OpenClStream& OpenClContext::allocation_stream() {
  const std::shared_ptr<_cl_context> native = context();
  const std::scoped_lock lock(mutex_);
  if (!allocation_stream_)
    allocation_stream_ = std::make_unique<OpenClStream>(native, info_, device_);
  return *allocation_stream_;
}

Region OpenClContext::allocate(std::int64_t nbytes, MemoryKind kind) {
  if (kind == MemoryKind::Device) return allocate_device(nbytes);
  Region region;
  if (kind == MemoryKind::Shared) {
    region = allocate_svm(nbytes, Residence::Shared);
  } else if (has_fine_svm_ && info_.shares_host_memory) {
    region = allocate_svm(nbytes, Residence::Pinned);
  } else {
    region = allocate_pinned(nbytes);
  }
  record_allocation(region, nbytes, kind);
  return region;
}

std::shared_ptr<_cl_mem> OpenClContext::create_buffer(Flags flags, std::int64_t nbytes,
                                                      void* host) {
  Status status = kSuccess;
  MemId buffer =
      api().clCreateBuffer(context().get(), flags, static_cast<Size>(nbytes), host, &status);
  check(status == kOutOfResources ? kAllocationFailure : status, "clCreateBuffer");
  return own(buffer, api().clReleaseMemObject);
}

std::shared_ptr<_cl_mem> OpenClContext::create_buffer_over(HostPages pages) {
  const std::shared_ptr<_cl_mem> buffer = create_buffer(
      kMemUseHostPtr | (pages.readonly ? kMemReadOnly : kMemReadWrite), pages.nbytes, pages.start);
  // The driver may use the pages for a while after our last reference is gone.
  auto kept = std::make_unique<HostPages>(std::move(pages));
  const auto let_go = [](MemId, void* owned) { delete static_cast<HostPages*>(owned); };
  check(api().clSetMemObjectDestructorCallback(buffer.get(), let_go, kept.get()),
        "clSetMemObjectDestructorCallback");
  std::ignore = kept.release();
  return buffer;
}

Region OpenClContext::allocate_device(std::int64_t nbytes) {
  if (!info_.shares_host_memory || nbytes < kMinBytesForHugePages) {
    const std::shared_ptr<_cl_mem> buffer = create_buffer(kMemReadWrite, nbytes, nullptr);
    if (!info_.shares_host_memory && nbytes >= kMinBytesToCommit)
      allocation_stream().commit(buffer.get());
    return {.start = {.handle = buffer.get(), .residence = Residence::Device}, .keeper = buffer};
  }
  const hostcopy::HostBlock block = hostcopy::allocate_host(nbytes);
  const std::shared_ptr<_cl_mem> buffer =
      create_buffer_over({.start = block.bytes.get(), .nbytes = nbytes, .keeper = block.bytes});
  return {.start = {.handle = buffer.get(), .residence = Residence::Device},
          .zeroed = block.zeroed,
          .keeper = buffer};
}

// OpenCL leaves several buffers over the same pages undefined, so there is one.
Region OpenClContext::use_host_memory(HostPages pages) {
  std::byte* const address = pages.start;
  const MemoryKind kind = pages.kind;
  const std::scoped_lock lock(host_buffers_mutex_);
  if (host_buffers_.size() >= next_host_sweep_) {
    std::erase_if(host_buffers_, [](const auto& known) { return known.second.buffer.expired(); });
    next_host_sweep_ = (2 * host_buffers_.size()) + 16;
  }
  HostBuffer& known = host_buffers_[address];
  std::shared_ptr<_cl_mem> buffer = known.buffer.lock();
  if (!buffer) {
    buffer = create_buffer_over(std::move(pages));
    known = {buffer, kind};
  }
  return region_over_host(buffer, address, kind);
}

std::optional<AdoptedRegion> OpenClContext::find_host_buffer(MemId buffer) {
  auto* address = query<std::byte*>(api().clGetMemObjectInfo, buffer, kMemHostPtr);
  const std::scoped_lock lock(host_buffers_mutex_);
  const auto known = host_buffers_.find(address);
  if (known == host_buffers_.end()) return std::nullopt;
  const std::shared_ptr<_cl_mem> kept = known->second.buffer.lock();
  if (kept.get() != buffer) return std::nullopt;
  const MemoryKind kind = known->second.kind;
  return AdoptedRegion{region_over_host(kept, address, kind), kind};
}

Region OpenClContext::allocate_svm(std::int64_t nbytes, Residence residence) {
  auto* address = static_cast<std::byte*>(
      api().clSVMAlloc(context().get(), kMemReadWrite | (has_fine_svm_ ? kMemSvmFineGrain : 0),
                       static_cast<Size>(nbytes), kAlignment));
  if (address == nullptr)
    fail<OutOfMemoryError>("clSVMAlloc could not allocate ", nbytes, " bytes");
  const std::shared_ptr<void> svm(address, [owner = context()](void* allocated) {
    if (is_driver_usable()) api().clSVMFree(owner.get(), allocated);
  });
  if (info_.shares_host_memory) hostcopy::prefer_huge_pages(address, nbytes);
  const std::shared_ptr<_cl_mem> buffer =
      create_buffer(kMemReadWrite | kMemUseHostPtr, nbytes, address);
  // The host may access coarse-grained SVM only while it is mapped, which an export cannot
  // guarantee.
  return {.start = {buffer.get(), 0, address, residence},
          .host_accessible = has_fine_svm_,
          .keeper = keep_both(buffer, svm)};
}

// OpenCL pins memory by keeping a buffer mapped. Kernels may not use a buffer while it is mapped.
Region OpenClContext::allocate_pinned(std::int64_t nbytes) {
  const std::shared_ptr<_cl_mem> buffer =
      create_buffer(kMemReadWrite | kMemAllocHostPtr, nbytes, nullptr);
  const std::shared_ptr<std::byte> mapped =
      allocation_stream().map({.handle = buffer.get()}, nbytes, true);
  return {.start = {.address = mapped.get(), .residence = Residence::Pinned},
          .host_accessible = true,
          .kernel_accessible = false,
          .keeper = keep_both(mapped, buffer)};
}

void OpenClContext::record_allocation(const Region& region, std::int64_t nbytes, MemoryKind kind) {
  AllocationRecord entry{{region, kind}, nbytes, region.keeper};
  entry.description.region.keeper = nullptr;
  const std::scoped_lock lock(mutex_);
  if (allocations_.size() >= next_sweep_) {
    std::erase_if(allocations_, [](const auto& known) { return known.second.keeper.expired(); });
    next_sweep_ = (2 * allocations_.size()) + 16;
  }
  // Any recorded allocation that starts inside the new one must have been freed, so forget it.
  allocations_.erase(allocations_.lower_bound(region.start.address),
                     allocations_.lower_bound(region.start.address + nbytes));
  allocations_.emplace(region.start.address, std::move(entry));
}

std::optional<AdoptedRegion> OpenClContext::find_by_handle(MemId buffer) {
  if (std::optional<AdoptedRegion> found = find_host_buffer(buffer)) return found;
  const std::scoped_lock lock(mutex_);
  for (const auto& [base, entry] : allocations_) {
    if (entry.description.region.start.handle != buffer) continue;
    AdoptedRegion found = entry.description;
    found.region.keeper = entry.keeper.lock();
    if (found.region.keeper) return found;
  }
  return std::nullopt;
}

std::optional<AdoptedRegion> OpenClContext::find_by_address(std::byte* address,
                                                            std::int64_t nbytes) {
  const std::scoped_lock lock(mutex_);
  if (const auto next = allocations_.upper_bound(address); next != allocations_.begin()) {
    const auto& [base, entry] = *std::prev(next);
    AdoptedRegion found = entry.description;
    if (nbytes <= entry.nbytes - (address - base)) found.region.keeper = entry.keeper.lock();
    if (found.region.keeper) {
      found.region.start = found.region.start + (address - base);
      return found;
    }
  }
  return std::nullopt;
}

AdoptedRegion OpenClContext::adopt_svm(std::byte* address, std::int64_t nbytes) {
  if (std::optional<AdoptedRegion> ours = find_by_address(address, nbytes)) return *std::move(ours);
  const std::shared_ptr<_cl_mem> buffer =
      create_buffer(kMemReadWrite | kMemUseHostPtr, nbytes, address);
  return {{.start = {buffer.get(), 0, address, Residence::Shared}, .keeper = buffer},
          MemoryKind::Shared};
}

AdoptedRegion OpenClContext::adopt(std::byte* address, std::int64_t nbytes) {
  if (std::optional<AdoptedRegion> ours = find_by_address(address, nbytes)) return *std::move(ours);
  fail<std::invalid_argument>(nbytes, " bytes at address ",
                              reinterpret_cast<std::uintptr_t>(address),
                              " do not lie in a 'shared' or 'host' buffer of opencl:", info_.index);
}

std::unique_ptr<Stream> OpenClContext::create_stream() {
  return std::make_unique<OpenClStream>(context(), info_, device_);
}

// Rejects pitched transfers within one buffer, because OpenCL requires equal pitches there, and
// drivers disagree on what counts as overlap.
bool OpenClContext::accepts(const Transfer& transfer) const {
  return transfer.dst.start.handle != transfer.src.start.handle;
}

std::shared_ptr<std::byte> OpenClContext::map(Stream& stream, Location start, std::int64_t nbytes,
                                              bool writable) {
  return static_cast<OpenClStream&>(stream).map(start, nbytes, writable);
}

std::string OpenClContext::binary_key() {
  const auto get = api().clGetDeviceInfo;
  auto* platform = query<PlatformId>(get, device_, kDevicePlatform);
  return concat("opencl|", query_text(api().clGetPlatformInfo, platform, kPlatformVersion), '|',
                info_.name, '|', query_text(get, device_, kDeviceVersion), '|',
                query_text(get, device_, kDriverVersion));
}

std::string OpenClContext::compile(const std::string& source,
                                   std::span<const std::string> options) {
  return compile_program(context().get(), device_, source, options);
}

std::shared_ptr<Program> OpenClContext::load(const std::string& binary) {
  return load_program(context().get(), device_, binary);
}

}  // namespace devferry::detail::opencl

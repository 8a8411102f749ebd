#pragma once

#include <map>
#include <memory>
#include <optional>

#include "backends/opencl/api.hpp"
#include "backends/opencl/dlpack.hpp"
#include "backends/opencl/stream.hpp"
#include "runtime/backend.hpp"
#include "support/fork.hpp"

namespace devferry::detail::opencl {

/// All memory that kernels can use has a `cl_mem`, including shared virtual memory (SVM), so that
/// every command is enqueued in the same way.
class OpenClContext final : public Context {
 public:
  /// Creates its own `cl_context` on first use, unless it is given `imported`.
  OpenClContext(DeviceId device, int index, std::shared_ptr<_cl_context> imported = nullptr);

  DeviceId device() const { return device_; }

  std::shared_ptr<_cl_context> context();

  /// Whether `context` is this object's `cl_context`.
  bool uses(ContextId context);

  /// The memory behind `buffer`, if this context allocated it as shared or host memory, or made it
  /// for `use_host_memory`.
  std::optional<AdoptedRegion> find_by_handle(MemId buffer);

  /// Like `adopt`, but trusts the caller that an unknown address is SVM of this context.
  AdoptedRegion adopt_svm(std::byte* address, std::int64_t nbytes);

  const DeviceInfo& info() const override { return info_; }
  Region allocate(std::int64_t nbytes, MemoryKind kind) override;
  AdoptedRegion adopt(std::byte* address, std::int64_t nbytes) override;
  std::unique_ptr<Stream> create_stream() override;
  bool accepts(const Transfer& transfer) const override;
  std::shared_ptr<std::byte> map(Stream& stream, Location start, std::int64_t nbytes,
                                 bool writable) override;
  Region use_host_memory(HostPages pages) override;
  const DlpackRules& dlpack_rules() const override { return opencl::dlpack_rules(); }
  bool can_compile() override { return has_compiler_; }
  std::string binary_key() override;
  std::string compile(const std::string& source, std::span<const std::string> options) override;
  std::shared_ptr<Program> load(const std::string& binary) override;

 private:
  /// A record of an allocation that has an address, so that `adopt` can look it up.
  struct AllocationRecord {
    AdoptedRegion description;  // Without its keeper.
    std::int64_t nbytes = 0;
    std::weak_ptr<const void> keeper;
  };

  /// A buffer that `use_host_memory` has made.
  struct HostBuffer {
    std::weak_ptr<_cl_mem> buffer;
    MemoryKind kind = MemoryKind::Device;
  };

  std::optional<AdoptedRegion> find_host_buffer(MemId buffer);
  std::optional<AdoptedRegion> find_by_address(std::byte* address, std::int64_t nbytes);
  OpenClStream& allocation_stream();
  std::shared_ptr<_cl_mem> create_buffer(Flags flags, std::int64_t nbytes, void* host);
  std::shared_ptr<_cl_mem> create_buffer_over(HostPages pages);
  Region allocate_device(std::int64_t nbytes);
  Region allocate_svm(std::int64_t nbytes, Residence residence);
  Region allocate_pinned(std::int64_t nbytes);
  void record_allocation(const Region& region, std::int64_t nbytes, MemoryKind kind);

  DeviceId device_;
  DeviceInfo info_;
  bool has_compiler_;
  bool has_fine_svm_ = false;

  Mutex mutex_;
  std::shared_ptr<_cl_context> context_;
  std::unique_ptr<OpenClStream> allocation_stream_;
  std::map<std::byte*, AllocationRecord> allocations_;
  std::size_t next_sweep_ = 0;

  Mutex host_buffers_mutex_;
  std::map<std::byte*, HostBuffer> host_buffers_;
  std::size_t next_host_sweep_ = 0;
};

}  // namespace devferry::detail::opencl

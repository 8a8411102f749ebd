#pragma once

#include <map>
#include <memory>

#include "backends/sycl/api.hpp"
#include "backends/sycl/dlpack.hpp"
#include "runtime/backend.hpp"
#include "support/fork.hpp"

namespace devferry::detail::sycl {

class SyclContext final : public Context {
 public:
  /// `position` is the device's number among all SYCL devices, and `index` its number among those
  /// with unified shared memory. If `imported` is null, the platform's default context is used, as
  /// in dpctl and dpnp.
  SyclContext(DeviceHandle device, int index, int position, ContextHandle imported = nullptr);

  DeviceRef device() const { return device_.get(); }
  int position() const { return position_; }
  ContextHandle context();

  /// A queue that never gets any work. SYCL needs a queue to allocate memory, and exports must name
  /// one.
  QueueRef idle_queue();

  /// The address of a real allocation of `kind`, which is exported in place of an empty allocation.
  std::byte* placeholder(MemoryKind kind);

  const DeviceInfo& info() const override { return info_; }
  Region allocate(std::int64_t nbytes, MemoryKind kind) override;
  AdoptedRegion adopt(std::byte* address, std::int64_t nbytes) override;
  std::unique_ptr<Stream> create_stream() override;
  bool accepts(const Transfer& /*transfer*/) const override { return false; }
  std::shared_ptr<std::byte> map(Stream& stream, Location start, std::int64_t nbytes,
                                 bool writable) override;
  Region use_host_memory(HostPages pages) override;
  const DlpackRules& dlpack_rules() const override { return sycl::dlpack_rules(); }
  bool can_compile() override { return info_.dialect != nullptr; }
  std::string compile(const std::string& source, std::span<const std::string> options) override;
  std::shared_ptr<Program> load(const std::string& binary) override;

 private:
  QueueHandle create_queue();

  DeviceHandle device_;
  int position_;
  DeviceInfo info_;

  Mutex context_mutex_;
  ContextHandle context_;
  Mutex queue_mutex_;
  QueueHandle idle_queue_;
  Mutex placeholders_mutex_;
  std::map<MemoryKind, Region> placeholders_;
};

}  // namespace devferry::detail::sycl

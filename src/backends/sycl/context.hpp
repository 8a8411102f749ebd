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
  /// `position` counts all of SYCL's devices, and `index` only those with unified shared memory.
  /// Without `imported` it works in the platform's default context, as dpctl and dpnp do.
  SyclContext(DeviceHandle device, int index, int position, ContextHandle imported = nullptr);

  DeviceRef device() const { return device_.get(); }
  int position() const { return position_; }
  ContextHandle context();

  /// A queue that no work is put on. SYCL allocates through one, and exports name one.
  QueueRef idle_queue();

  /// A real allocation of `kind`, which stands for empty ones in exports.
  std::byte* placeholder(MemoryKind kind);

  const DeviceInfo& info() const override { return info_; }
  Region allocate(std::int64_t nbytes, MemoryKind kind) override;
  AdoptedRegion adopt(std::byte* address, std::int64_t nbytes) override;
  std::unique_ptr<Stream> create_stream() override;
  bool accepts(const Transfer& /*transfer*/) const override { return false; }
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

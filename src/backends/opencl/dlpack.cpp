#include "backends/opencl/dlpack.hpp"

#include <utility>

#include "backends/opencl/opencl.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/registry.hpp"
#include "support/text.hpp"

namespace devferry::detail::opencl {
namespace {

class Rules final : public DlpackRules {
 public:
  dlpack::DeviceIds devices_of(const Buffer& buffer) const override {
    if (buffer.host_accessible()) return {dlpack::DeviceId{}};
    return {{dlpack::kOpenCl, buffer.device().state().info().index}};
  }

  std::optional<Buffer> import_handle(void* data,
                                      const std::shared_ptr<const void>& owner) const override {
    ImportedBuffer imported = import_buffer(static_cast<MemId>(data), nullptr);
    return adopt_region(device_for(imported.context), std::move(imported.memory), imported.nbytes,
                        owner);
  }

  Device device_holding(dlpack::DeviceId id, const void* /*first*/) const override {
    return Device(concat("opencl:", id.index));
  }
};

}  // namespace

const DlpackRules& dlpack_rules() {
  static const Rules& rules = *new Rules;
  return rules;
}

}  // namespace devferry::detail::opencl

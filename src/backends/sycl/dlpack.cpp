#include "backends/sycl/dlpack.hpp"

#include "backends/sycl/context.hpp"
#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "support/text.hpp"

namespace devferry::detail::sycl {
namespace {

/// DLPack's device index counts all SYCL devices, including those without unified shared memory.
int position_of(const Device& device) {
  return static_cast<SyclContext&>(device.state().context()).position();
}

class Rules final : public DlpackRules {
 public:
  // The CPU device comes first, because NumPy, PyTorch and JAX recognize no other DLPack device for
  // this memory.
  dlpack::DeviceIds devices_of(const Buffer& buffer) const override {
    dlpack::DeviceIds ids = DlpackRules::devices_of(buffer);
    const Device& device = buffer.device();
    const bool is_in_default_context = &Device(device.spec()).state() == &device.state();
    if (is_in_default_context) ids.push_back({dlpack::kOneApi, position_of(device)});
    return ids;
  }

  Device device_holding(dlpack::DeviceId id, const void* /*first*/) const override {
    for (const Device& device : devices()) {
      if (device.backend() == "sycl" && position_of(device) == id.index) return device;
    }
    fail<DeviceError>("DLPack names SYCL's device ", id.index,
                      ", which is absent or has no unified shared memory");
  }
};

}  // namespace

const DlpackRules& dlpack_rules() {
  static const Rules& rules = *new Rules;
  return rules;
}

}  // namespace devferry::detail::sycl

#include "runtime/dlpack_rules.hpp"

#include "devferry/error.hpp"
#include "runtime/registry.hpp"
#include "support/text.hpp"

namespace devferry::detail {

dlpack::DeviceIds DlpackRules::devices_of(const Buffer& buffer) const {
  if (!buffer.host_accessible()) return {};
  return {dlpack::DeviceId{}};
}

dlpack::Waiter DlpackRules::waiter_for(const Buffer& buffer, dlpack::DeviceId /*id*/,
                                       const std::optional<NumberedStream>& stream) const {
  if (stream) {
    // MPI passes a stream when it asks for a tensor, and would then treat a `cl_mem` as an address.
    fail<BufferError>("DLPack: memory of ", buffer.device().spec(), " has no numbered streams as ",
                      "it is exported, so stream must be None, not ", stream->number);
  }
  return {};
}

Device DlpackRules::device_holding(dlpack::DeviceId /*id*/, const void* /*first*/) const {
  return cpu_device();
}

const DlpackRules& Context::dlpack_rules() const {
  static const DlpackRules& host_only = *new DlpackRules;
  return host_only;
}

}  // namespace devferry::detail

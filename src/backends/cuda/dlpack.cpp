#include "backends/cuda/dlpack.hpp"

#include "backends/cuda/exchange.hpp"
#include "runtime/device_state.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

constexpr std::int64_t kNoOrdering = -1;

Device device_at(std::int32_t index) { return Device(concat("cuda:", index)); }

/// Pinned memory counts as host memory, which has no streams.
bool has_streams(dlpack::DeviceId id) { return id.type != dlpack::kCudaHost; }

class Rules final : public DlpackRules {
 public:
  dlpack::DeviceIds devices_of(const Buffer& buffer) const override {
    if (buffer.kind() == MemoryKind::Host) return {{dlpack::kCudaHost}};
    if (buffer.host_accessible()) return {{dlpack::kCudaManaged}};
    return {{dlpack::kCuda, buffer.device().state().info().index}};
  }

  dlpack::Waiter waiter_for(const Buffer& buffer,
                            std::optional<std::int64_t> stream) const override {
    if (stream == kNoOrdering) return {.is_needed = false};
    // If the memory is host-accessible and the consumer passes no stream, the consumer may be
    // running on the host, so the calling thread has to wait.
    if (!stream && buffer.host_accessible()) return {};
    return {.stream = stream_for(buffer, stream ? check_stream(*stream, "DLPack") : kLegacyStream)};
  }

  dlpack::Request request_for(dlpack::DeviceId id) const override {
    if (!has_streams(id)) return {};
    // A default stream refers to the current device, and PyTorch exports only from the current
    // device. So the producer's device is made current during the export.
    return {kLegacyStream, id.type == dlpack::kCuda ? make_current(device_at(id.index)) : nullptr};
  }

  Device device_holding(dlpack::DeviceId id, const void* first) const override {
    return id.type == dlpack::kCuda ? device_at(id.index) : cuda::device_holding(first);
  }

  // The producer has ordered its work before the legacy stream, but devferry's queues are not
  // ordered with that stream, so wait for it here.
  void follow_producer(dlpack::DeviceId id, const Buffer& imported) const override {
    if (has_streams(id)) wait_for_stream(imported, kLegacyStream);
  }
};

}  // namespace

const DlpackRules& dlpack_rules() {
  static const Rules& rules = *new Rules;
  return rules;
}

}  // namespace devferry::detail::cuda

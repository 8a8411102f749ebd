#include "backends/cuda/dlpack.hpp"

#include <utility>

#include "backends/cuda/exchange.hpp"
#include "runtime/device_state.hpp"
#include "runtime/queue_state.hpp"
#include "runtime/sharers.hpp"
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
    const dlpack::DeviceId gpu{dlpack::kCuda, buffer.device().state().info().index};
    if (buffer.kind() == MemoryKind::Host) return {{dlpack::kCudaHost}, dlpack::DeviceId{}};
    if (buffer.host_accessible()) return {{dlpack::kCudaManaged}, gpu};
    return {gpu};
  }

  dlpack::Waiter waiter_for(const Buffer& buffer, dlpack::DeviceId id,
                            const std::optional<NumberedStream>& stream) const override {
    if (stream && stream->number == kNoOrdering) return {.is_needed = false};
    // A consumer that passes no stream for memory that the host can use may be running on the host,
    // so the calling thread has to wait.
    if (!stream && id.type != dlpack::kCuda) return {};
    const NumberedStream consumer = stream.value_or(NumberedStream{kLegacyStream});
    const std::uintptr_t number = check_stream(consumer.number, "DLPack");
    const std::optional<Device> device =
        id.type == dlpack::kCuda ? buffer.device() : device_of_streams(buffer);
    return {.stream = stream_now(device, number), .followed = lasting_stream(device, consumer)};
  }

  dlpack::Request request_for(dlpack::DeviceId id, const dlpack::Parties& parties) const override {
    if (!has_streams(id)) return {};
    const std::optional<Device> device =
        id.type == dlpack::kCuda ? std::optional(device_at(id.index)) : std::nullopt;
    dlpack::Request request;
    // A default stream refers to the current device, and PyTorch exports only from the current
    // device. So the producer's device is made current during the export.
    if (device) request.scope = make_current(*device);
    if (!parties.is_immutable) {
      request.followed =
          parties.producer ? lasting_stream(device, *parties.producer) : unknown_stream(device);
    }

    // Without a queue, the producer's own stream needs no ordering with itself, and involves no
    // other. That also leaves a capture intact, until the work itself is refused.
    std::uintptr_t number = parties.producer ? parties.producer->number : kLegacyStream;
    if (number <= kPerThreadStream) number = kLegacyStream;
    request.asked = stream_now(device, number);
    if (const Queue* queue = parties.queue; queue != nullptr && device == queue->device()) {
      const auto handle = reinterpret_cast<std::uintptr_t>(queue->state().native_handle());
      std::shared_ptr<Stream> consumer = stream_now(device, handle);
      if (!request.asked->is_capturing()) {
        if (consumer->is_capturing()) refuse_capture();
        request.asked = std::move(consumer);
        number = handle;
      }
    }
    request.stream = static_cast<std::int64_t>(number);
    return request;
  }

  Device device_holding(dlpack::DeviceId id, const void* first) const override {
    return id.type == dlpack::kCuda ? device_at(id.index) : cuda::device_holding(first);
  }
};

}  // namespace

const DlpackRules& dlpack_rules() {
  static const Rules& rules = *new Rules;
  return rules;
}

}  // namespace devferry::detail::cuda

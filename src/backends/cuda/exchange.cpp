#include "backends/cuda/exchange.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backends/cuda/gpu.hpp"
#include "backends/cuda/memory.hpp"
#include "backends/cuda/stream.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_queues.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

/// The per-thread default stream differs from thread to thread. The legacy stream is ordered with
/// all of those streams, so it is used in their place.
CUstream_st* handle_of(std::uintptr_t stream) {
  return stream <= kPerThreadStream ? legacy_handle() : reinterpret_cast<CUstream_st*>(stream);
}

/// Throws the usual error if there is no GPU, or if this is a forked child.
Gpu& first_gpu() {
  const Device checked("cuda");
  return *gpus().front();
}

Gpu& gpu_of(const Device& device) { return *gpus()[device.state().context().info().index]; }

/// The GPU of the thread's current context, or `fallback` if it has none.
Gpu& current_gpu(Gpu& fallback) {
  CUctx_st* context = nullptr;
  fallback.check(driver().cuCtxGetCurrent(&context), "finding the current context");
  if (context == nullptr) return fallback;
  int device = 0;
  fallback.check(driver().cuCtxGetDevice(&device), "finding the device");
  return **std::ranges::find(gpus(), device, &Gpu::device);
}

Gpu& gpu_of_handle(std::uintptr_t stream) {
  Gpu& first = first_gpu();
  CUctx_st* context = nullptr;
  int device = 0;
  first.check(driver().cuStreamGetCtx(handle_of(stream), &context), "looking up a stream");
  first.check(driver().cuCtxPushCurrent_v2(context), "entering a stream's context");
  const int result = driver().cuCtxGetDevice(&device);
  driver().cuCtxPopCurrent_v2(&context);
  first.check(result, "finding a stream's device");
  Gpu& gpu = **std::ranges::find(gpus(), device, &Gpu::device);
  if (gpu.context() != context) {
    fail<std::invalid_argument>("stream ", stream, " does not belong to the primary context of ",
                                gpu.spec(), ", which is the one that devferry uses");
  }
  return gpu;
}

Gpu& gpu_of_stream(const std::optional<Device>& device, std::uintptr_t stream) {
  if (stream > kPerThreadStream) return gpu_of_handle(stream);
  return device ? gpu_of(*device) : current_gpu(first_gpu());
}

}  // namespace

std::uintptr_t check_stream(std::int64_t stream, std::string_view protocol) {
  if (stream <= 0) {
    fail<std::invalid_argument>(protocol, ": stream must be None, 1 for the legacy stream, 2 for ",
                                "the per-thread one, or a handle, not ", stream);
  }
  return stream;
}

std::shared_ptr<Stream> stream_now(const std::optional<Device>& device, std::uintptr_t number) {
  return wrap_stream(gpu_of_stream(device, number), handle_of(number), nullptr);
}

std::shared_ptr<Stream> lasting_stream(const std::optional<Device>& device,
                                       const NumberedStream& stream) {
  const auto number = static_cast<std::uintptr_t>(stream.number);
  Gpu& gpu = gpu_of_stream(device, number);
  std::shared_ptr<const void> owner = find_own_stream(handle_of(number));
  if (!owner) owner = stream.owner;
  if (!owner && number > kPerThreadStream) return every_stream(gpu);
  return wrap_stream(gpu, handle_of(number), std::move(owner));
}

std::shared_ptr<Stream> unknown_stream(const std::optional<Device>& device) {
  return every_stream(gpu_of_stream(device, kLegacyStream));
}

std::optional<Device> device_of_streams(const Buffer& buffer) {
  return buffer.kind() == MemoryKind::Device ? std::optional(buffer.device()) : std::nullopt;
}

Device device_holding(const void* address) {
  Gpu& first = first_gpu();
  return Device((address == nullptr ? current_gpu(first) : owner_of(address)).spec());
}

std::shared_ptr<const void> make_current(const Device& device) {
  return std::make_shared<Gpu::Current>(gpu_of(device));
}

Queue queue_over(std::uintptr_t stream, std::shared_ptr<const void> owner) {
  Gpu& gpu = gpu_of_stream(std::nullopt, stream);
  // This releases the operands of earlier work, whose owners may then free memory.
  const Gpu::RelaxedCapture relaxed;
  return queue_for_foreign_stream(Device(gpu.spec()), handle_of(stream), [&] {
    return wrap_stream(gpu, handle_of(stream), std::move(owner));
  });
}

}  // namespace devferry::detail::cuda

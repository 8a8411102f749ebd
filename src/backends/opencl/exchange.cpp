#include "backends/opencl/exchange.hpp"

#include <stdexcept>
#include <utility>

#include "backends/opencl/context.hpp"
#include "backends/opencl/opencl.hpp"
#include "backends/opencl/query.hpp"
#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_queues.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/interruption.hpp"
#include "runtime/queue_state.hpp"
#include "runtime/registry.hpp"
#include "support/text.hpp"

namespace devferry::detail::opencl {
namespace {

OpenClContext& context_of(const Device& device) {
  return static_cast<OpenClContext&>(device.state().context());
}

/// The command queue of a library that exported memory. Any thread may record a fence in it, or
/// make it wait for one. If it can call, that may be a fence from any back end.
class ExporterStream final : public OpenClStream {
 public:
  using OpenClStream::OpenClStream;

  bool can_wait(const Fence& fence) const override {
    return can_call() || OpenClStream::can_wait(fence);
  }

  void wait(const std::shared_ptr<Fence>& fence) override {
    const std::scoped_lock lock(mutex_);
    if (OpenClStream::can_wait(*fence)) {
      OpenClStream::wait(fence);
      return;
    }
    forget_last_event();
    call([fence] { wait_ignoring_failure(*fence); });
  }

  std::shared_ptr<Fence> record() override {
    const std::scoped_lock lock(mutex_);
    forget_last_event();
    return OpenClStream::record();
  }

 private:
  Mutex mutex_;
};

/// An access that orders work on `imported`, but does not keep its memory alive.
Access non_owning_access(const Buffer& imported, const Layout& layout) {
  Access access = Access::of(imported, layout, Mode::ReadWrite);
  auto alias = std::make_shared<Memory>(*access.memory);
  alias->region.keeper = nullptr;
  alias->region.sharers = nullptr;
  alias->exporters.clear();
  alias->ignores_sharers = true;
  alias->whole = access.memory;
  access.memory = std::move(alias);
  return access;
}

}  // namespace

Device device_of_queue(void* queue) {
  const Device discovered("opencl");
  const auto get = api().clGetCommandQueueInfo;
  auto* native = static_cast<QueueId>(queue);
  return device_for(context_for(query<ContextId>(get, native, kQueueContext),
                                query<DeviceId>(get, native, kQueueDevice)));
}

Device device_of_context(void* context) {
  const Device discovered("opencl");
  return device_for(context_for(static_cast<ContextId>(context), nullptr));
}

Buffer import_memory(const Device& device, void* memory, std::shared_ptr<const void> owner) {
  ImportedBuffer imported = import_buffer(static_cast<MemId>(memory), context_of(device).device());
  if (imported.context.get() != &context_of(device)) {
    fail<std::invalid_argument>("the OpenCL buffer belongs to another context than its queue");
  }
  return adopt_region(device, std::move(imported.memory), imported.nbytes, std::move(owner));
}

Buffer import_svm(const Device& device, void* address, std::int64_t nbytes,
                  std::shared_ptr<const void> owner) {
  check_kind(device, MemoryKind::Shared);
  check_pointer(address, nbytes);
  AdoptedRegion memory{.kind = MemoryKind::Shared};
  if (nbytes > 0) memory = context_of(device).adopt_svm(static_cast<std::byte*>(address), nbytes);
  return adopt_region(device, std::move(memory), nbytes, std::move(owner));
}

Queue queue_over(void* queue) {
  const Device device = device_of_queue(queue);
  return queue_for_foreign_stream(device, queue, [&]() -> std::unique_ptr<Stream> {
    return std::make_unique<OpenClStream>(context_of(device).context(), device.state().info(),
                                          static_cast<QueueId>(queue));
  });
}

void order_after_events(const Buffer& imported, const Layout& layout, void* queue,
                        std::span<void* const> events) {
  if (layout.size() == 0 || (queue == nullptr && events.empty())) return;
  const Device& device = imported.device();
  const Queue ordering_queue =
      queue != nullptr ? queue_over(queue) : queue_for_foreign_stream(device, nullptr, [&] {
        return context_of(device).create_stream();
      });
  ordering_queue.state().enqueue(
      {non_owning_access(imported, layout)}, [&](Stream& stream, Writing&) {
        for (void* event : events) {
          static_cast<OpenClStream&>(stream).enqueue_barrier(static_cast<EventId>(event));
        }
      });
}

void order_with_exporter(const Buffer& imported, const Layout& layout, void* queue,
                         std::span<void* const> events) {
  if (layout.size() == 0) return;
  order_after_events(imported, layout, queue, events);
  const Device& device = imported.device();
  std::shared_ptr<Stream> stream;
  if (queue != nullptr) {
    stream = std::make_shared<ExporterStream>(context_of(device).context(), device.state().info(),
                                              static_cast<QueueId>(queue));
  }
  share_for_good(imported, std::move(stream));
}

NativeDevice native_device(const Device& device) {
  return {context_of(device).context().get(), context_of(device).device()};
}

}  // namespace devferry::detail::opencl

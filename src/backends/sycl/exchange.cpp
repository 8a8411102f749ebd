#include "backends/sycl/exchange.hpp"

#include <stdexcept>
#include <utility>

#include "backends/sycl/stream.hpp"
#include "backends/sycl/sycl.hpp"
#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_queues.hpp"
#include "runtime/registry.hpp"
#include "support/text.hpp"

namespace devferry::detail::sycl {
namespace {

/// Throws the usual error if there is no device, or if this is a forked child.
void require_runtime() { const Device checked("sycl"); }

SyclContext& context_of(const Device& device) {
  return static_cast<SyclContext&>(device.state().context());
}

Device device_holding(const void* address, ContextRef context, DeviceHandle named) {
  auto* pointer = static_cast<UsmRef>(const_cast<void*>(address));
  const Enum type =
      address != nullptr ? api().DPCTLUSM_GetPointerType(pointer, context) : kUsmUnknown;
  if (type == kUsmDevice || type == kUsmShared) {
    named = own(api().DPCTLUSM_GetPointerDevice(pointer, context), api().DPCTLDevice_Delete,
                "finding a pointer's device");
  }
  return device_for(context_for(context, named));
}

}  // namespace

Device device_by_queue(void* queue, const void* address) {
  require_runtime();
  auto* native = static_cast<QueueRef>(queue);
  const ContextHandle context =
      own(api().DPCTLQueue_GetContext(native), api().DPCTLContext_Delete, "reading a queue");
  return device_holding(
      address, context.get(),
      own(api().DPCTLQueue_GetDevice(native), api().DPCTLDevice_Delete, "reading a queue"));
}

Device device_by_context(void* context, const void* address) {
  require_runtime();
  auto* native = static_cast<ContextRef>(context);
  return device_holding(address, native, take_devices(api().DPCTLContext_GetDevices(native)).at(0));
}

Device device_by_filter(const std::string& filter, const void* address) {
  require_runtime();
  const auto selector =
      own(api().DPCTLFilterSelector_Create(filter.c_str()), api().DPCTLDeviceSelector_Delete);
  DeviceHandle device;
  if (selector) {
    device = own(api().DPCTLDevice_CreateFromSelector(selector.get()), api().DPCTLDevice_Delete);
  }
  if (!device) fail<std::invalid_argument>("the SYCL filter '", filter, "' selects no device");
  const ContextHandle context = own(api().DPCTLDeviceMgr_GetCachedContext(device.get()),
                                    api().DPCTLContext_Delete, "getting the default context");
  return device_holding(address, context.get(), std::move(device));
}

void wait_for_queue(void* queue) { api().DPCTLQueue_Wait(static_cast<QueueRef>(queue)); }

std::shared_ptr<Stream> foreign_stream(const Device& device, void* queue) {
  return wrap_exporter_queue(context_of(device).context(),
                             own(api().DPCTLQueue_Copy(static_cast<QueueRef>(queue)),
                                 api().DPCTLQueue_Delete, "retaining a queue"));
}

Queue queue_over(void* queue, std::shared_ptr<const void> owner) {
  const Device device = device_by_queue(queue, nullptr);
  return queue_for_foreign_stream(device, queue, [&] {
    return wrap_queue(context_of(device).context(), {owner, static_cast<QueueRef>(queue)}, true);
  });
}

void* exported_queue(const Device& device) { return context_of(device).idle_queue(); }

void* placeholder(const Device& device, MemoryKind kind) {
  return context_of(device).placeholder(kind);
}

}  // namespace devferry::detail::sycl

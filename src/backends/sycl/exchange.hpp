#pragma once

// Other libraries' contexts and queues. They are passed as dpctl's references, in a `void*`.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "devferry/buffer.hpp"
#include "devferry/queue.hpp"

namespace devferry::detail::sycl {

// Each of these three gives the device that holds `address`, in the context that it names. Where
// that is host memory or none of the context's, it gives the named device, or the context's first.

Device device_by_queue(void* queue, const void* address);
Device device_by_context(void* context, const void* address);
/// A filter such as "opencl:cpu:0" names its device's default context.
Device device_by_filter(const std::string& filter, const void* address);

/// Blocks until the work that is on `queue` now has ended.
void wait_for_queue(void* queue);

/// From now on `queue`, which is in its context, waits for queued work on the new `imported`.
void hold_back_for(const Buffer& imported, void* queue);

/// A queue that enqueues on `queue`, as `borrow_queue` gives it. `owner` keeps the reference valid.
Queue queue_over(void* queue, std::shared_ptr<const void> owner);

/// A queue in the context of `device`, for exports to name. It is valid for as long as `device` is.
void* exported_queue(const Device& device);

/// An address that SYCL knows as `kind`, for an empty export. Valid for as long as `device` is.
void* placeholder(const Device& device, MemoryKind kind);

/// DLPack's number for a device. Nothing outside its default context, which DLPack implies.
std::optional<std::int32_t> dlpack_id(const Device& device);

/// Throws `DeviceError` if there is no such device.
Device device_by_dlpack_id(std::int32_t id);

}  // namespace devferry::detail::sycl

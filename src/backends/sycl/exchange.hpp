#pragma once

// Working with other libraries' contexts and queues, which are passed as dpctl references cast to
// `void*`.

#include <memory>
#include <string>

#include "devferry/queue.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::sycl {

// Each of these three functions returns the device that holds `address`, in the context that the
// first argument identifies. If `address` is host memory or does not belong to that context, the
// result is the device of the queue or filter, or the first device of the context.

Device device_by_queue(void* queue, const void* address);
Device device_by_context(void* context, const void* address);
/// A filter such as "opencl:cpu:0" identifies the default context of the device that it selects.
Device device_by_filter(const std::string& filter, const void* address);

/// Blocks until the work already on `queue` has finished.
void wait_for_queue(void* queue);

/// Wraps another library's `queue` so that devferry can make it wait for fences. The queue must be
/// in the context of `device`.
std::shared_ptr<Stream> foreign_stream(const Device& device, void* queue);

/// A queue that enqueues on `queue`. See `queue_for_foreign_stream` for its lifetime. `owner` keeps
/// the dpctl reference valid.
Queue queue_over(void* queue, std::shared_ptr<const void> owner);

/// A queue in the context of `device`, which exports use to identify that context. It stays valid
/// for as long as `device` does.
void* exported_queue(const Device& device);

/// An address to export for an empty array, which SYCL recognizes as memory of `kind`. It stays
/// valid for as long as `device` does.
void* placeholder(const Device& device, MemoryKind kind);

}  // namespace devferry::detail::sycl

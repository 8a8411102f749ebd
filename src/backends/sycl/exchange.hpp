#pragma once

// Other libraries' contexts and queues. They are passed as dpctl's references, in a `void*`.

#include <memory>
#include <string>

#include "devferry/queue.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::sycl {

// Each of these three gives the device that holds `address`, in the context that it names. Where
// that is host memory or none of the context's, it gives the named device, or the context's first.

Device device_by_queue(void* queue, const void* address);
Device device_by_context(void* context, const void* address);
/// A filter such as "opencl:cpu:0" names its device's default context.
Device device_by_filter(const std::string& filter, const void* address);

/// Blocks until the work that is on `queue` now has ended.
void wait_for_queue(void* queue);

/// Another library's `queue`, which is in the context of `device`, in order to hold it back.
std::shared_ptr<Stream> foreign_stream(const Device& device, void* queue);

/// A queue that enqueues on `queue`, as `borrow_queue` gives it. `owner` keeps the reference valid.
Queue queue_over(void* queue, std::shared_ptr<const void> owner);

/// A queue in the context of `device`, for exports to name. It is valid for as long as `device` is.
void* exported_queue(const Device& device);

/// An address that SYCL knows as `kind`, for an empty export. Valid for as long as `device` is.
void* placeholder(const Device& device, MemoryKind kind);

}  // namespace devferry::detail::sycl

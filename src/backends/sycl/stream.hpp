#pragma once

#include <memory>

#include "backends/sycl/api.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::sycl {

/// A stream over `queue`, which is in `context`. If the queue is out-of-order, as dpctl's queues
/// are by default, barriers surround each command. `native_handle` returns the queue only if it is
/// borrowed.
std::unique_ptr<Stream> wrap_queue(ContextHandle context, QueueHandle queue, bool is_borrowed);

/// Like `wrap_queue`, for another library's queue that devferry only makes wait for fences. Any
/// thread may call `wait` on the result.
std::shared_ptr<Stream> wrap_exporter_queue(ContextHandle context, QueueHandle queue);

}  // namespace devferry::detail::sycl

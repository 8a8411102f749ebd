#pragma once

#include <memory>

#include "backends/sycl/api.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::sycl {

/// A stream over `queue`, which is in `context`. If that queue runs out of order, as dpctl's do by
/// default, barriers surround each command. Only a borrowed queue is given as the native handle.
std::unique_ptr<Stream> wrap_queue(ContextHandle context, QueueHandle queue, bool is_borrowed);

/// The same for a queue that devferry only holds back, on which any thread may call `wait`.
std::shared_ptr<Stream> wrap_exporter_queue(ContextHandle context, QueueHandle queue);

}  // namespace devferry::detail::sycl

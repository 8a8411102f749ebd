#pragma once

#include <memory>

#include "devferry/queue.hpp"
#include "runtime/backend.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// Returns a queue for another library's stream. If a queue for `native_handle` still has pending
/// work, it is reused. Otherwise, and always for a null handle, a new queue is created over
/// `wrap()`. Dropping the result does not block, because the queue is kept until a later call finds
/// it idle.
Queue queue_for_foreign_stream(const Device& device, const void* native_handle,
                               FunctionRef<std::unique_ptr<Stream>()> wrap);

}  // namespace devferry::detail

#pragma once

#include <memory>

#include "devferry/queue.hpp"
#include "runtime/backend.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// A queue for another library's stream: the one that is still busy with `native_handle`, else a
/// new one over `wrap()`. A null handle always gives a new one. Dropping the result does not wait:
/// it is kept until a later call finds it idle.
Queue borrow_queue(const Device& device, const void* native_handle,
                   FunctionRef<std::unique_ptr<Stream>()> wrap);

}  // namespace devferry::detail

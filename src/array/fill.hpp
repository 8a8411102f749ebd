#pragma once

// `Route::Fill`: one value from the host, repeated on a device. The value is read during the call,
// and travels inside the command.

#include <optional>

#include "layout/plan.hpp"
#include "runtime/queue_state.hpp"

namespace devferry::detail {

/// Whether `plan` repeats one small value. `src` is on the host, and `dst` is a device's memory.
bool is_fill(const CopyPlan& plan, const Memory& dst);

/// Reads the value, and returns a memset or one kernel. Returns `nullopt` if that takes a kernel
/// and the device has no compiler.
std::optional<StoredCommands> prepare_fill(const CopyPlan& plan, const Memory& dst,
                                           const Memory& src);

}  // namespace devferry::detail

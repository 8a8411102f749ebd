#pragma once

// Copy functions that later layers need in addition to the public `copy`.

#include <optional>

#include "devferry/array.hpp"
#include "runtime/access.hpp"
#include "runtime/foreign_work.hpp"

namespace devferry::detail {

/// Copies `src` into `fresh`, a new array of the same shape. Unlike `copy`, it may write the
/// padding inside elements, which is faster and leaves no stale bytes there. It converts as
/// `Casting::Unsafe` allows, and the caller has checked the two types.
void initialize(const Array& fresh, const Array& src, const std::optional<Queue>& queue);

/// Whether the host could use the array's bytes now: no pending work conflicts, no other library
/// may have work on them, and no write to them has failed.
bool is_ready(const Array& array, Mode mode);

/// Waits for pending work that conflicts with the array, other libraries' too. Throws if `mode`
/// reads bytes that a failed write damaged.
void wait_for_queues(const Array& array, Mode mode, Use use = Use::HostExport);

/// Calls `wait_for_queues`, and returns the array for use in the many steps of one blocking call.
/// Those steps do not wait for other libraries again.
Array claim(const Array& array, Mode mode);

}  // namespace devferry::detail

#pragma once

// Remembers the bytes that a failed write left undefined, so that reading them raises. An entry
// lasts until the bytes are overwritten or the buffer that was written to is gone.

#include <exception>
#include <span>

#include "runtime/access.hpp"

namespace devferry::detail {

/// Whether any bytes are marked. Costs one atomic load.
bool any_damage();

/// A `DeviceError` if one of `accesses` reads marked bytes, else null.
std::exception_ptr find_damage(std::span<const Access> accesses);

/// Marks the bytes that `accesses` write if there is a `failure`, and clears them otherwise.
void record_outcome(std::span<const Access> accesses, const std::exception_ptr& failure);

}  // namespace devferry::detail

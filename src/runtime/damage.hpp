#pragma once

// Remembers the bytes that a failed write left undefined, so that reading them raises. A mark lasts
// until the bytes are overwritten or the buffer that was written to is gone.

#include <exception>
#include <span>

#include "runtime/access.hpp"

namespace devferry::detail {

/// Whether any of these bytes are marked. Where none are marked anywhere, it costs one atomic load.
bool touches_damage(const Footprint& footprint);

/// A `DeviceError` if one of `accesses` reads marked bytes, else null.
std::exception_ptr find_damage(std::span<const Access> accesses);

/// Clears the marks of the bytes that `accesses` write.
void record_success(std::span<const Access> accesses);

/// Marks the bytes that `accesses` write.
void record_failure(std::span<const Access> accesses, const std::exception_ptr& failure);

/// For work that failed before it wrote anything. This marks only essential writes, unless the
/// caller has yet to hear of the failure from `queue`. Then it marks the others too, until
/// `lift_unreported`, so that their old values are not taken for new ones.
void record_refusal(std::span<const Access> accesses, const std::exception_ptr& failure,
                    const void* queue = nullptr);

/// `queue` has reported the refusal of `accesses`.
void lift_unreported(std::span<const Access> accesses, const void* queue);

}  // namespace devferry::detail

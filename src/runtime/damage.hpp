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

/// Whether what `find_damage` gave comes only from the faults of kernels.
bool stems_from_fault(const std::exception_ptr& damage);

/// Clears the marks of the bytes that `accesses` write.
void record_success(std::span<const Access> accesses);

/// Marks the bytes that `accesses` write.
void record_failure(std::span<const Access> accesses, const std::exception_ptr& failure);

/// For work that failed before it wrote anything. This marks only essential writes, unless the
/// caller has yet to hear of the failure from `queue`. Then it marks the others too, until
/// `record_report`, so that their old values are not taken for new ones.
void record_refusal(std::span<const Access> accesses, const std::exception_ptr& failure,
                    const void* queue = nullptr);

/// For a kernel in `queue` that found a fault of its own and left its results incomplete, and for
/// work that read those. Once that is reported, the marks no longer stop a kernel that writes
/// there, so the launches can be repeated.
void record_fault(std::span<const Access> accesses, const std::exception_ptr& failure,
                  const void* queue);

/// `queue` has reported the refusal or fault of `accesses`.
void record_report(std::span<const Access> accesses, const void* queue);

}  // namespace devferry::detail

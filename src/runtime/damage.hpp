#pragma once

// Tracks the bytes that a failed write left undefined, so that reading them throws. Such bytes are
// marked as damaged until they are overwritten or the buffer that was written to is freed.

#include <exception>
#include <span>

#include "runtime/access.hpp"

namespace devferry::detail {

/// Whether any of these bytes are marked. If there are no marks at all, this costs one atomic load.
bool touches_damage(const Footprint& footprint);

/// A `DeviceError` if one of `accesses` reads marked bytes, else null.
std::exception_ptr find_damage(std::span<const Access> accesses);

/// Whether an error returned by `find_damage` was caused only by kernel faults.
bool stems_from_fault(const std::exception_ptr& damage);

/// Clears the marks of the bytes that `accesses` write.
void record_success(std::span<const Access> accesses);

/// Marks the bytes that `accesses` write.
void record_failure(std::span<const Access> accesses, const std::exception_ptr& failure);

/// Records a refusal: work that failed before it wrote anything. Writes with `damages_if_refused`
/// are marked. If `queue` is given, it has not yet reported the failure to the caller, so the other
/// writes are marked too, until `record_report`. That stops their old values from being mistaken
/// for results.
void record_refusal(std::span<const Access> accesses, const std::exception_ptr& failure,
                    const void* queue = nullptr);

/// Records a fault: a kernel in `queue` detected an error of its own and left its results
/// incomplete. Also used for work that read such results. Once the fault has been reported, the
/// marks no longer block a kernel that writes to those bytes, so the launches can be repeated.
void record_fault(std::span<const Access> accesses, const std::exception_ptr& failure,
                  const void* queue);

/// Records that `queue` has reported the refusal or fault of `accesses` to the caller.
void record_report(std::span<const Access> accesses, const void* queue);

}  // namespace devferry::detail

#pragma once

// The precedence rules of `Placement`.

#include <cstdint>
#include <optional>
#include <string>

#include "devferry/buffer.hpp"
#include "devferry/placement.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {

/// Throws `std::invalid_argument` if the parts of one level are known to contradict each other.
void check_level(const Placement& level);

/// The device that `placement` gives, without calling an allocator.
Device resolve_device(const Placement& placement);

/// A buffer of exactly `nbytes`. Given a `source`, its device and kind rank just below the first
/// level of `placement`.
Buffer allocate(std::int64_t nbytes, std::int64_t alignment, const Placement& placement,
                const Buffer* source = nullptr);

/// What to store for `buffer`.
SavedPlacement saved_placement(const Buffer& buffer);

struct Restored {
  Buffer buffer;
  /// Set if the saved device or kind is missing here, and says what was done instead.
  std::optional<std::string> warning;
};

/// A buffer for stored data. `saved` ranks just below `DEVFERRY_DEVICE`.
Restored allocate_saved(std::int64_t nbytes, std::int64_t alignment, const Placement& placement,
                        const SavedPlacement& saved);

}  // namespace devferry::detail

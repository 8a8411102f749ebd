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

/// The device that `placement` resolves to, found without calling an allocator.
Device resolve_device(const Placement& placement);

/// Allocates a buffer of exactly `nbytes`. If `source` is given, its device and kind take
/// precedence over every level of `placement` except the first.
Buffer allocate(std::int64_t nbytes, std::int64_t alignment, const Placement& placement,
                const Buffer* source = nullptr);

/// The placement to record when `buffer` is saved.
SavedPlacement saved_placement(const Buffer& buffer);

struct Restored {
  Buffer buffer;
  /// Set if the saved device or kind is not available. It says what was used instead.
  std::optional<std::string> warning;
};

/// Allocates a buffer for loaded data. In order of precedence, `saved` comes just after
/// `DEVFERRY_DEVICE`.
Restored allocate_saved(std::int64_t nbytes, std::int64_t alignment, const Placement& placement,
                        const SavedPlacement& saved);

}  // namespace devferry::detail

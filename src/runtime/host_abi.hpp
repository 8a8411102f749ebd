#pragma once

// The calling convention for programs that are compiled to host code. Their dialect declares the
// same types in C, as `dv_launch` and `dv_entry`.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace devferry::detail {

/// Stored binaries depend on this layout, so new fields may only be added at the end.
struct HostLaunch {
  std::array<std::int64_t, 3> grid = {};
  std::array<std::int64_t, 3> block = {};
  const void* const* arguments = nullptr;  ///< The address of each argument.
  std::int64_t stack_bytes = 0;            ///< The stack size of each thread in a block.
  std::int64_t workers = 0;                ///< The number of host threads that share the blocks.
};

/// The structure that a program exports for each function, under the name `kHostEntryPrefix`
/// followed by the function's name.
struct HostEntry {
  /// Runs the blocks `[first, last)`, except that it may exchange some blocks with the calls for
  /// the neighbouring ranges. If `needs_stacks` is set, `stacks` has room for the stacks of one
  /// block's threads.
  void (*run)(const HostLaunch* launch, std::int64_t first, std::int64_t last, std::byte* stacks);
  std::int64_t needs_stacks;
};

inline constexpr std::string_view kHostEntryPrefix = "dv_entry_";

}  // namespace devferry::detail

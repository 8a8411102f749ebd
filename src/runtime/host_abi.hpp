#pragma once

// How a program is called if its dialect is host code. That dialect declares the same types in C,
// as `dv_launch` and `dv_entry`.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace devferry::detail {

/// Stored binaries read this too, so it may only grow at the end.
struct HostLaunch {
  std::array<std::int64_t, 3> grid = {};
  std::array<std::int64_t, 3> block = {};
  const void* const* arguments = nullptr;  ///< The address of each.
  std::int64_t stack_bytes = 0;            ///< For each thread of a block.
  std::int64_t workers = 0;                ///< The threads that share the blocks.
};

/// What a program exports under `kHostEntryPrefix` and a function's name.
struct HostEntry {
  /// Runs the blocks `[first, last)`, give or take those that it trades with the neighbouring
  /// calls. If it needs them, `stacks` has room for one block's threads.
  void (*run)(const HostLaunch* launch, std::int64_t first, std::int64_t last, std::byte* stacks);
  std::int64_t needs_stacks;
};

inline constexpr std::string_view kHostEntryPrefix = "dv_entry_";

}  // namespace devferry::detail

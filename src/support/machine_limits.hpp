#pragma once

// What the machine and the process's control groups allow, in cgroups v1 or v2. `root` is the
// folder that contains `proc` and the mount points.

#include <cstdint>
#include <filesystem>
#include <optional>

namespace devferry::detail {

/// How many CPUs' worth of time the process may use, rounded up. This is the smallest quota among
/// its group and that group's ancestors, or nullopt if no quota can be read.
std::optional<std::int64_t> cpu_quota(const std::filesystem::path& root);

/// About how many more bytes the process can take before the kernel has to kill one, or nullopt if
/// that cannot be read. Cached files and free swap space count as spare.
std::optional<std::int64_t> spare_memory(const std::filesystem::path& root);

}  // namespace devferry::detail

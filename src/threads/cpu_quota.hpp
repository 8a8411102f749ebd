#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace devferry::detail {

/// How many CPUs' worth of time the process's control group allows, rounded up. This is the
/// smallest quota among the group and its ancestors, in cgroups v1 or v2, or nullopt if no quota
/// can be read. `root` is the folder that contains `proc` and the mount points.
std::optional<std::int64_t> cpu_quota(const std::filesystem::path& root);

}  // namespace devferry::detail

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace devferry::detail {

/// How many CPUs' worth of time the process's control group allows, rounded up: the least of its
/// own quota and its ancestors', in either version of cgroups. Nothing if none can be read.
/// `root` is the folder that has `proc` and the mounts.
std::optional<std::int64_t> cpu_quota(const std::filesystem::path& root);

}  // namespace devferry::detail

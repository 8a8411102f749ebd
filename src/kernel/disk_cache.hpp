#pragma once

// A cache of compiled kernels on disk, in `DEVFERRY_CACHE_DIR` or else the user's cache folder. The
// cache is optional: a folder that is unusable, or that other users could write to, is silently
// ignored.

#include <optional>
#include <string>
#include <string_view>

namespace devferry::detail::disk_cache {

/// The binary stored under `key`, or `nullopt` if it is missing or damaged.
std::optional<std::string> find(const std::string& key);

/// Replaces the entry atomically, so any number of processes may call `store` and `find` at once.
void store(const std::string& key, std::string_view binary);

}  // namespace devferry::detail::disk_cache

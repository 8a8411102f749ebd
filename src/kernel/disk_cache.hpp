#pragma once

// Binaries on disk, in `DEVFERRY_CACHE_DIR` or else the user's cache folder. It is only ever an
// aid: a folder that is unusable, or that other users could write to, is passed over in silence.

#include <optional>
#include <string>
#include <string_view>

namespace devferry::detail::disk_cache {

/// The binary stored under `key`, if it is there and whole.
std::optional<std::string> find(const std::string& key);

/// Replaces the entry in one step, so any number of processes may store and find at once.
void store(const std::string& key, std::string_view binary);

}  // namespace devferry::detail::disk_cache

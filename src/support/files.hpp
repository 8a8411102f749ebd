#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace devferry::detail {

/// The whole file, unless it cannot be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

/// Writes all of `bytes` to an open file. False, with `errno` set, if that fails.
bool write_all(int descriptor, std::string_view bytes);

}  // namespace devferry::detail

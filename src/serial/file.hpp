#pragma once

// Files that several threads read or write by position. A failure of the system throws
// `std::filesystem::filesystem_error`.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "support/files.hpp"

namespace devferry::detail {

/// Throws for `errno`.
[[noreturn]] void fail_on_file(const char* action, const std::filesystem::path& path);

/// Throws `std::invalid_argument` if the system would see only part of `path`.
void check_path(const std::filesystem::path& path);

class InputFile {
 public:
  /// Throws `FormatError` for a pipe or a device.
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return size_; }

  /// Throws `FormatError` if the file has shrunk.
  void read(std::int64_t offset, std::span<std::byte> out) const;

  /// The first `nbytes`, or as many as there are.
  std::string read_start(std::int64_t nbytes) const;

  /// Throws `FormatError` for this file.
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
};

}  // namespace devferry::detail

#pragma once

// Files that several threads read or write by position. A failure of the system throws
// `std::filesystem::filesystem_error`.

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "support/files.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// Throws for `errno`.
[[noreturn]] void fail_on_file(const char* action, const std::filesystem::path& path);

/// Throws `std::invalid_argument` if the system would see only part of `path`.
void check_path(const std::filesystem::path& path);

/// A handle for opening files in a folder, which outlasts a `chdir` or the folder's renaming. It is
/// empty, with `errno` set, on failure.
Descriptor open_folder_of(const std::filesystem::path& file);

class InputFile {
 public:
  using Step = FunctionRef<void(std::int64_t done, std::span<const std::byte> bytes)>;

  /// Throws `FormatError` for a pipe or a device.
  explicit InputFile(std::filesystem::path path);

  /// One of any number of files: `name` in `folder`, which is `path` in messages. It stays open
  /// only if the process has descriptors to spare, and is otherwise opened for each read.
  InputFile(std::filesystem::path path, std::shared_ptr<const Descriptor> folder, std::string name);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return status_.st_size; }

  /// Throws `FormatError` if the file has shrunk, or is one of many and no longer what it was.
  void read(std::int64_t offset, std::span<std::byte> out) const;

  /// The same, and shows each `step` bytes to `after_step` as they arrive.
  void read(std::int64_t offset, std::span<std::byte> out, std::int64_t step,
            Step after_step) const;

  /// The first `nbytes`, or as many as there are.
  std::string read_start(std::int64_t nbytes) const;

  /// Throws `FormatError` for this file.
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  Descriptor open() const;
  struct stat status_of(const Descriptor& file) const;
  void check_unchanged(const Descriptor& file) const;
  void fill(const Descriptor& file, std::int64_t offset, std::span<std::byte> out) const;

  std::filesystem::path path_;
  std::shared_ptr<const Descriptor> folder_;  ///< Null unless it is one of many.
  std::string name_;
  Descriptor descriptor_;  ///< Empty if it is opened for each read.
  struct stat status_{};   ///< When it was first opened.
};

}  // namespace devferry::detail

#pragma once

// Files that several threads read or write at explicit offsets. A failed system call throws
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

/// Throws a `filesystem_error` for the current `errno`.
[[noreturn]] void fail_on_file(const char* action, const std::filesystem::path& path);

/// Throws `std::invalid_argument` if `path` has a null byte, at which the system would cut it off.
void check_path(const std::filesystem::path& path);

/// Opens the folder that contains `file`, for use with `openat`. The descriptor stays valid after a
/// `chdir` or a rename of the folder. On failure it is empty, and `errno` is set.
Descriptor open_folder_of(const std::filesystem::path& file);

class InputFile {
 public:
  using Step = FunctionRef<void(std::int64_t done, std::span<const std::byte> bytes)>;

  /// Throws `FormatError` for a pipe or a device.
  explicit InputFile(std::filesystem::path path);

  /// Opens `name` in `folder` as one file of a set that may be large, such as a model's shards.
  /// `path` is used in messages. The file stays open only if the process has descriptors to spare,
  /// and is otherwise reopened for each read.
  InputFile(std::filesystem::path path, std::shared_ptr<const Descriptor> folder, std::string name);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return status_.st_size; }

  /// Throws `FormatError` if the file has shrunk, or if it belongs to a set and has been modified
  /// or replaced since it was opened.
  void read(std::int64_t offset, std::span<std::byte> out) const;

  /// Like the overload above, but reads `step` bytes at a time and passes each part to
  /// `after_step`.
  void read(std::int64_t offset, std::span<std::byte> out, std::int64_t step,
            Step after_step) const;

  /// The first `nbytes` of the file, or all of it if it is shorter.
  std::string read_start(std::int64_t nbytes) const;

  /// Throws a `FormatError` that names this file and gives `reason`.
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  Descriptor open() const;
  struct stat status_of(const Descriptor& file) const;
  void check_unchanged(const Descriptor& file) const;
  void fill(const Descriptor& file, std::int64_t offset, std::span<std::byte> out) const;

  std::filesystem::path path_;
  std::shared_ptr<const Descriptor> folder_;  ///< Null unless the file belongs to a set.
  std::string name_;
  Descriptor descriptor_;  ///< Empty if the file is reopened for each read.
  struct stat status_{};   ///< The status when the file was first opened.
};

}  // namespace devferry::detail

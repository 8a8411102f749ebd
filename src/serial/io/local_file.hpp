#pragma once

// Reads this machine's files. A failed system call throws `std::filesystem::filesystem_error`.

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "devferry/buffer.hpp"
#include "devferry/layout.hpp"
#include "devferry/store.hpp"
#include "serial/io/direct_io.hpp"
#include "support/files.hpp"

namespace devferry::detail {

/// Throws a `filesystem_error` for the current `errno`.
[[noreturn]] void fail_on_file(const char* action, const std::filesystem::path& path);

/// Throws `std::invalid_argument` if `path` has a null byte, at which the system would cut it off.
void check_path(const std::filesystem::path& path);

/// Opens the folder that contains `file`, for use with `openat`. The descriptor stays valid after a
/// `chdir` or a rename of the folder. On failure it is empty, and `errno` is set.
Descriptor open_folder_of(const std::filesystem::path& file);

/// Waits until the entries of the folder `name` in `parent` are on the disk. Returns false, with
/// `errno` set, if that fails where it is possible.
bool sync_folder(const Descriptor& parent, const char* name);

/// Throws a `FormatError` that names a file and gives `reason`.
[[noreturn]] void refuse_file(const std::filesystem::path& path, std::string_view reason);

class LocalFile final : public Source {
 public:
  /// Throws `FormatError` for a pipe or a device.
  explicit LocalFile(std::filesystem::path path);

  /// Opens `name` in `folder` as one file of a set that may be large, such as a model's shards.
  /// `path` is used in messages. The file stays open only if the process has descriptors to spare,
  /// and is otherwise reopened for each read.
  LocalFile(std::filesystem::path path, std::shared_ptr<const Descriptor> folder, std::string name);

  std::int64_t size() const override { return status_.st_size; }
  Pace pace() const override;

  /// Throws `FormatError` if the file has shrunk, or if it belongs to a set and has been modified
  /// or replaced since it was opened.
  void read(std::int64_t offset, std::span<std::byte> out) const override;

  /// Like `read`, but past the page cache if it can. `out` may reach beyond the end of the file.
  void read_direct(std::int64_t offset, std::span<std::byte> out, DiskGate& gate) const;

  /// Whether its path now names another file.
  bool is_replaced() const;

  /// For each range, whether the page cache seems to hold it. Linux says that it does of any file
  /// that the process neither owns nor may write.
  std::vector<bool> find_cached(std::span<const ByteRange> ranges) const;

  /// The whole file as a `cpu` buffer over the page cache. It is read-only, or with `copy_on_write`
  /// a write gives this process its own copy of the page.
  Buffer map(bool copy_on_write) const;

 private:
  Descriptor open() const;
  /// The descriptor that stays open, or else a new one, which is stored in `reopened`.
  const Descriptor& descriptor(Descriptor& reopened) const;
  struct stat status_of(const Descriptor& file) const;
  void check_unchanged(const Descriptor& file) const;
  void fill(const Descriptor& file, std::int64_t offset, std::span<std::byte> out) const;
  /// Null, with `errno` set, on failure.
  std::shared_ptr<std::byte> map_pages(int protection, int flags) const;
  [[noreturn]] void refuse(std::string_view reason) const { refuse_file(path_, reason); }

  std::filesystem::path path_;
  std::shared_ptr<const Descriptor> folder_;  ///< Null unless the file belongs to a set.
  std::string name_;
  Descriptor descriptor_;  ///< Empty if the file is reopened for each read.
  struct stat status_{};   ///< The status when the file was first opened.
};

}  // namespace devferry::detail

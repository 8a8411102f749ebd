#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "serial/io/file.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// A new file that replaces `path` on `commit`, and otherwise leaves no trace.
///
/// If the file system supports it, the file has no name until `commit`, so even a killed process
/// leaves nothing behind. Its temporary name is one of a few that all saves from this host into
/// that folder share. A lock marks the names in use, so the next save reclaims any file that a
/// killed save left. A job that restarts on another host never reuses those names, so a large save
/// also removes old temporary files from any host.
///
/// A path such as `/dev/fd/3` refers to an open file, which cannot be replaced, so that file is
/// written in place. It must be empty, so that a failed save can be undone by truncating it.
class AtomicFile {
 public:
  /// If `path` is a symbolic link, its target is replaced and the link is kept. Reserves `nbytes`,
  /// so that a full disk is reported at once.
  AtomicFile(const std::filesystem::path& path, std::int64_t nbytes, bool try_unnamed = true);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  /// Thread-safe.
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;

  /// Starts writing these bytes back to the disk, so that `sync` has less to wait for.
  void start_sync(std::int64_t offset, std::int64_t nbytes) const;
  void sync() const;

  /// With `durable`, it also waits until the folder's new entry is on the disk.
  void commit(bool durable);

 private:
  void open_in_place();
  void reserve(std::int64_t nbytes) const;
  void create(bool try_unnamed);
  void claim_name(FunctionRef<bool(const char*)> try_name);
  bool refers_to(const char* name, const Descriptor& file) const;
  bool remove_if_abandoned(const char* name) const;
  void remove_stale(const std::filesystem::path& folder) const;
  void discard() noexcept;
  [[noreturn]] void fail_with_errno() const;

  std::filesystem::path path_;
  std::string final_name_;
  std::string temporary_name_;  ///< Empty while the file has no temporary name.
  unsigned mode_ = 0;
  /// Whether an open file is being written in place. Cleared by `commit`.
  bool is_in_place_ = false;
  Descriptor folder_;
  Descriptor file_;
};

}  // namespace devferry::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "devferry/store.hpp"
#include "serial/io/direct_io.hpp"
#include "support/files.hpp"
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
class AtomicFile final : public Sink {
 public:
  struct Options {
    bool durable = true;
    /// Whether a symbolic link is kept, and its target replaced.
    bool follows_links = true;
    /// A file whose owner and mode the new one takes, if `path` does not exist.
    std::filesystem::path predecessor = {};
    bool try_unnamed = true;
  };

  /// Reserves `nbytes`, so that a full disk is reported at once. A large durable file is written
  /// past the page cache.
  AtomicFile(const std::filesystem::path& path, std::int64_t nbytes, const Options& options);
  ~AtomicFile() override;
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  Pace pace() const override;
  std::int64_t alignment() const override;
  bool is_sequential() const override { return false; }

  /// Thread-safe.
  void write(std::int64_t offset, std::span<const std::byte> bytes) override;

  /// If the file is durable, these wait until its data, and then its name, are on the disk.
  void flush() override;
  void commit() override;

 private:
  void open_in_place();
  void prepare_for_data();
  void create(bool try_unnamed);
  void claim_name(FunctionRef<bool(const char*)> try_name);
  void remove_stale(const std::filesystem::path& folder) const;
  void discard() noexcept;
  [[noreturn]] void fail_with_errno() const;

  std::filesystem::path path_;
  std::int64_t nbytes_;
  bool is_durable_;
  std::string final_name_;
  std::string temporary_name_;  ///< Empty while the file has no temporary name.
  unsigned mode_ = 0;
  /// Whether an open file is being written in place. Cleared by `commit`.
  bool is_in_place_ = false;
  Descriptor folder_;
  Descriptor file_;
  Descriptor direct_;  ///< The same file, for direct I/O. Empty if that is not used.
  DiskGate gate_;
};

/// Removes `file` if it is the temporary file of an `AtomicFile` whose process has ended.
void remove_if_abandoned(const std::filesystem::path& file);

}  // namespace devferry::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "serial/io/file.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// A new file that takes the place of `path` on `commit`, and otherwise leaves no trace.
///
/// Where the file system allows, it has no name until then, so even a kill leaves nothing. Its
/// temporary name is one of a few that all saves from this host into that folder share. A lock
/// marks those in use, so the next save reclaims what a killed one left. A job that is restarted
/// elsewhere never comes back to those names, so a large save also reclaims any host's old ones.
///
/// A path such as `/dev/fd/3` stands for an open file, whose place no other can take. That file is
/// written itself. It must be empty, so that emptying it again undoes everything.
class AtomicFile {
 public:
  /// A symbolic link is followed and kept. Reserves `nbytes`, so that a full disk shows at once.
  AtomicFile(const std::filesystem::path& path, std::int64_t nbytes, bool try_nameless = true);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  /// Thread-safe.
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;

  /// Starts to bring these bytes to the disk, so that `sync` has less to wait for.
  void start_sync(std::int64_t offset, std::int64_t nbytes) const;
  void sync() const;

  /// With `durable`, it also waits until the folder's new entry is on the disk.
  void commit(bool durable);

 private:
  void open_in_place();
  void reserve(std::int64_t nbytes) const;
  void create(bool try_nameless);
  void claim_name(FunctionRef<bool(const char*)> try_name);
  bool is_named(const char* name, const Descriptor& file) const;
  bool remove_if_abandoned(const char* name) const;
  void remove_stale(const std::filesystem::path& folder) const;
  void discard() noexcept;
  [[noreturn]] void fail_here() const;

  std::filesystem::path path_;
  std::string final_name_;
  std::string temporary_name_;  ///< Empty while it has none.
  unsigned mode_ = 0;
  bool is_in_place_ = false;  ///< Until `commit`.
  Descriptor folder_;
  Descriptor file_;
};

}  // namespace devferry::detail

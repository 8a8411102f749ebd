#pragma once

// Implement these to keep checkpoints somewhere other than in local files. Any method may throw,
// and the exception reaches the caller of `save`, `load` or `open`.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace devferry {

/// How a file is best read or written.
struct Pace {
  /// The size of one read or write.
  std::int64_t request_bytes = std::int64_t{4} << 20;
  /// The most requests to have in flight, each on a thread of its own. With 1, they are all made on
  /// the caller's thread.
  int depth = 1;
};

/// A file that is open for reading. It may outlive its store.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::int64_t size() const = 0;
  virtual Pace pace() const { return {}; }

  /// Fills all of `out` from `offset`, or throws. Threads that share a `Checkpoint` call it
  /// concurrently, whatever the depth.
  virtual void read(std::int64_t offset, std::span<std::byte> out) const = 0;

  /// Called after each series of reads. Throws `FormatError` if the file has been replaced since
  /// it was opened.
  virtual void confirm() const {}
};

/// A new file that is being written. If it is destroyed before `commit`, it discards what it can.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual Pace pace() const { return {}; }

  /// Whether the writes must come in order, one at a time. The arrays are then read twice, because
  /// their checksums stand at the start of the file.
  virtual bool is_sequential() const { return true; }

  /// Writes start and end on multiples of this, or at the end of the file. It must divide the
  /// pace's `request_bytes`. By default, all writes but the file's last therefore have that size.
  virtual std::int64_t alignment() const { return pace().request_bytes; }

  /// Each part of the file is written once.
  virtual void write(std::int64_t offset, std::span<const std::byte> bytes) = 0;

  /// Called after the last write, to finish slow work while the save can still be cancelled.
  virtual void flush() {}

  /// Makes the file visible under its name, in place of any older one.
  virtual void commit() = 0;
};

/// A place that keeps files by name. Only checkpoints in folders need more than `open` and
/// `create`.
class Store {
 public:
  virtual ~Store() = default;

  virtual std::unique_ptr<Source> open(const std::filesystem::path& file) = 0;

  /// Starts a file of exactly `nbytes`. With `durable`, its commit must survive a power failure.
  virtual std::unique_ptr<Sink> create(const std::filesystem::path& file, std::int64_t nbytes,
                                       bool durable) = 0;

  /// The names in a folder. Nothing if `path` is not a folder.
  virtual std::optional<std::vector<std::string>> list(const std::filesystem::path& /*path*/) {
    return std::nullopt;
  }

  /// Creates a folder if need be, and keeps other saves out of it while the result lives.
  virtual std::shared_ptr<void> hold_folder(const std::filesystem::path& /*folder*/) {
    return nullptr;
  }

  /// Returns whether the file is gone.
  virtual bool remove(const std::filesystem::path& /*file*/) { return false; }

  /// Removes a folder if it is empty.
  virtual void remove_folder(const std::filesystem::path& /*folder*/) {}

  /// Gives a file a second name without copying it. Returns false if the store cannot.
  virtual bool link(const std::filesystem::path& /*file*/, const std::filesystem::path& /*name*/) {
    return false;
  }
};

}  // namespace devferry

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "devferry/layout.hpp"
#include "support/files.hpp"

namespace devferry::detail {

/// One opening of a file that lives in memory and has no name. The kernel frees the file when its
/// last descriptor and mapping are gone.
///
/// Locks are shared ones, so they never block. They belong to the opening, and not to the process
/// or the descriptor: they last until every copy of the descriptor is closed, including those that
/// were inherited or are on their way through a socket.
class MemoryFile {
 public:
  /// A file that takes no memory before `commit`, and that nobody can resize.
  static MemoryFile create(std::int64_t nbytes);

  explicit MemoryFile(Descriptor descriptor = Descriptor()) : descriptor_(std::move(descriptor)) {}

  int descriptor() const { return descriptor_.number(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

  /// Another opening of the file, without locks.
  MemoryFile reopen() const;

  /// Makes this another copy of the opening `other`, under the descriptor that it has now, and
  /// returns the opening that it was.
  MemoryFile exchange(const MemoryFile& other) const;

  /// Gives `range` its pages, so that touching it cannot raise a signal. Throws `OutOfMemoryError`.
  void commit(ByteRange range) const;

  /// Frees the pages of `range`, in every process.
  void discard(ByteRange range) const;

  std::string read(ByteRange range) const;

  /// Maps the whole file. A read-only mapping cannot be made writable later.
  std::shared_ptr<std::byte> map(std::int64_t nbytes, bool readonly) const;

  void lock(ByteRange range) const;
  void unlock(ByteRange range) const;

  /// Whether another opening has locked any of `range`.
  bool is_locked_elsewhere(ByteRange range) const;

  /// Discards every part of `range` that no other opening has locked. Returns whether that freed
  /// anything.
  bool discard_unlocked(ByteRange range) const;

 private:
  Descriptor descriptor_;
};

/// Throws `OutOfMemoryError` or `DeviceError` for the `errno` of a system call that shares memory.
[[noreturn]] void fail_to_share(const char* action);

}  // namespace devferry::detail

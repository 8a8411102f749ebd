#pragma once

// The checks and notifications that another library needs when devferry uses its memory.

#include <memory>

#include "devferry/buffer.hpp"

namespace devferry::detail {

/// Represents the library that exported some memory. Each method is called on the thread that
/// requested the work, with none of devferry's locks held.
class Exporter {
 public:
  virtual ~Exporter() = default;

  /// Called before each use, so it may also order that use after the library's latest work. Throws
  /// `std::invalid_argument` if the library has moved or freed the memory.
  virtual void check_present() const {}

  /// Called before `buffer` is written. Throws `std::invalid_argument` if the memory is read-only
  /// although the library did not flag it so.
  virtual void check_writable(const Buffer& /*buffer*/) const {}

  /// Called after the memory has been written, or a write to it has been enqueued.
  virtual void note_write() const {}

  /// Called after the library's stream has been made to wait for enqueued work on the memory.
  virtual void note_held_back() const {}
};

/// Attaches `exporter` to `imported`, which must be new and not yet shared. Sub-buffers inherit the
/// exporter. Exporters are called in the order in which they were added.
void add_exporter(const Buffer& imported, std::shared_ptr<const Exporter> exporter);

/// Code that takes a buffer from its user calls these: `check_present` before each use,
/// `check_writable` before a write, and `note_write` after it. The core does not call them itself,
/// because it also copies on its own threads.
void check_present(const Buffer& buffer);
void check_writable(const Buffer& buffer);
void note_write(const Buffer& buffer);

}  // namespace devferry::detail

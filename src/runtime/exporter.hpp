#pragma once

// What devferry owes another library whose memory it uses.

#include <memory>

#include "devferry/buffer.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// Stands for the library that exported some memory. Each call comes on the thread of the caller
/// whose work it is about, with none of devferry's locks held.
class Exporter {
 public:
  virtual ~Exporter() = default;

  /// Throws `std::invalid_argument` if the library has moved or freed the memory.
  virtual void check_present() const {}

  /// Throws `std::invalid_argument` if `buffer`, which is about to be written, is read-only though
  /// the library did not say so.
  virtual void check_writable(const Buffer& /*buffer*/) const {}

  /// The memory has been written, or a write to it has been enqueued.
  virtual void note_write() const {}

  /// Work on the memory has been enqueued, and the library's own has to come after `fence`.
  virtual void follow(const std::shared_ptr<Fence>& /*fence*/) const {}
};

/// For a library that uses the memory on `stream`, which then waits for queued work on it. Where it
/// cannot, or is null, whoever queues that work waits instead. Any thread may call its `wait`.
std::shared_ptr<const Exporter> exporter_on(std::shared_ptr<Stream> stream);

/// `imported` is new, and has not been handed out yet. Its parts inherit `exporter`, which is told
/// things after those that were added before it.
void add_exporter(const Buffer& imported, std::shared_ptr<const Exporter> exporter);

/// For code that takes a buffer from its user: before each use, before a write, and after one.
/// The core does not make these calls itself, since it also copies on threads of its own.
void check_present(const Buffer& buffer);
void check_writable(const Buffer& buffer);
void note_write(const Buffer& buffer);

}  // namespace devferry::detail

#pragma once

// What devferry knows of other libraries' work on a block of memory. `foreign_work.hpp` orders
// devferry's own work with it.

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/backend.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

/// Who has been given a block's address, apart from the borrowers of open loans. It only grows.
enum class Exposure : std::uint8_t {
  Private,
  /// Host code, or a borrower whose loan has ended. They may leave work on any stream when they let
  /// go of the block, so its next owner waits for all of them.
  Limited,
  /// Code that may use the block on the default streams at any time.
  Raw,
};

/// Throws the `DeviceError` for work that meets a stream which `is_capturing`.
[[noreturn]] void refuse_capture();

/// Null for a null stream.
inline const void* identity_of(const std::shared_ptr<Stream>& stream) {
  return stream ? stream->identity() : nullptr;
}

/// The streams on which other libraries use one block, and fences for their work on streams that
/// are no longer followed. All sub-buffers of the block share it. Thread-safe.
///
/// A loan is the time for which another library has the block: from an export until its deleter
/// runs, or for good if there is no deleter or the block is that library's own. When the last loan
/// ends, each stream is replaced by a fence, so that later work no longer waits for whatever else
/// those streams do.
class Sharers {
 public:
  explicit Sharers(CommonStreams common) : common_(std::move(common)) {}

  /// The sharers for the next owner of a block whose streams have been retired. They inherit its
  /// fences.
  std::shared_ptr<Sharers> successor() const;

  const std::shared_ptr<Stream>& default_stream() const { return common_.by_default; }

  void expose(Exposure exposure);
  Exposure exposure() const { return exposure_.load(); }

  void begin_loan() { ++loans_; }
  void end_loan() noexcept;
  bool is_on_loan() const { return loans_.load() > 0; }

  /// Follows `stream` until the last loan ends. Any thread must be able to call its `record` and
  /// `wait` at any time. Null stands for a library that has no stream to hold back, so that a call
  /// which enqueues work on the block has to wait for that work itself. Returns whether the stream
  /// is new to the block.
  bool follow(std::shared_ptr<Stream> stream);

  bool follows(const void* identity) const;

  /// Whether a use of the block would record a fence in every stream.
  bool follows_every_stream() const { return common_.every && follows(common_.every->identity()); }

  Streams followed() const;

  /// Makes every later use of the block wait for `fence`.
  void add(std::shared_ptr<Fence> fence);

  /// Whether `streams` or `pending_fences` may return anything.
  bool has_work() const { return has_work_.load(); }

  /// The streams to order a use of the block with. Those whose loans have ended are retired first.
  Streams streams();
  Fences pending_fences();

  /// Blocks until the work for the block's previous owner has ended.
  void finish_inherited();

  /// For a block that its owner has dropped. If it was ever exposed, the user may have taken it to
  /// any stream, so it is then ordered with every stream. Returns whether no stream is left to
  /// retire.
  bool close() noexcept;

  /// Replaces all streams by fences. Returns false if one cannot take a fence now.
  bool retire_streams() noexcept;

  /// Blocks until the fences have been reached, and ignores failures.
  void finish() noexcept;

 private:
  struct Retired {
    const void* stream = nullptr;  ///< The identity of the stream that it stands for, if any.
    std::shared_ptr<Fence> fence;
  };

  void retire(const std::shared_ptr<Stream>& stream) noexcept;
  void retire_all_but_every_stream() noexcept;
  bool is_usable() const { return generation_ == fork_generation(); }

  const CommonStreams common_;
  const unsigned generation_ = fork_generation();
  std::atomic<Exposure> exposure_ = Exposure::Private;
  std::atomic<std::int64_t> loans_ = 0;
  std::atomic<bool> has_work_ = false;

  // Held only for bookkeeping. A stream may own a Python object, so none is released under it.
  mutable Mutex mutex_;
  Streams streams_;              ///< The one that was named last comes last.
  std::vector<Retired> fences_;  ///< At most one for each stream, however long its backlog.
  Fences inherited_;
};

/// If `region` has sharers, waits for their work and then releases its keeper.
void release_after_sharers(Region& region) noexcept;

}  // namespace devferry::detail

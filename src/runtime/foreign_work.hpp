#pragma once

// Orders devferry's work with other libraries' work on the same memory, in both directions.

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "devferry/buffer.hpp"
#include "runtime/access.hpp"
#include "runtime/backend.hpp"
#include "runtime/shared_ranges.hpp"

namespace devferry::detail {

/// Records that another library uses `buffer` on `stream` for as long as the memory exists. See
/// `Sharers::follow`. A `cpu` buffer must be a new import.
void share_for_good(const Buffer& buffer, std::shared_ptr<Stream> stream);

/// Records that another library uses `buffer` on `streams` until the result is released.
std::shared_ptr<const void> lend(const Buffer& buffer, const Streams& streams);

/// `buffer` if it is on loan, and otherwise buffers over some of its bytes that are.
std::vector<Buffer> find_on_loan(const Buffer& buffer);

/// Adds `stream` to those of a buffer that is on loan.
void follow(const Buffer& buffer, std::shared_ptr<Stream> stream);

/// The address of `buffer`, for code outside devferry that runs on the host.
std::byte* expose_to_host(const Buffer& buffer);

/// False if no other library can have work pending on `memory`.
bool may_have_foreign_work(const Memory& memory);

/// False if queued work on `access` needs no ordering with other libraries.
bool needs_foreign_ordering(const Access& access);

/// A blocking call also waits for the default streams, unless its memory is pinned and no other
/// code has its address. An export to the host does so only while a library may use the memory on
/// them.
enum class Use : std::uint8_t { BlockingCall, HostExport };

/// Waits until other libraries' work so far on `accesses` has ended.
void finish_foreign_work(std::span<const Access> accesses, Use use);

/// The same bytes, with no ordering against other libraries. It is for the steps of a blocking call
/// that has already waited for them.
Buffer without_sharers(const Buffer& buffer);

/// Makes `consumer` wait for other libraries' work so far on `access`. The calling thread waits
/// where the stream cannot.
void order_after_foreign_work(const Access& access, Stream& consumer);

/// Other libraries' part in one piece of queued work. It keeps their operands alive, because
/// another thread may settle the work's task as soon as it is published.
class ForeignWork {
 public:
  /// `own` is the stream that the work goes to, which needs no ordering with itself.
  ForeignWork(std::span<const Access> accesses, const Stream& own);

  /// Fences for the other libraries' work so far, which the work must wait for. Throws
  /// `DeviceError` if one of their streams is under graph capture.
  Fences record() const;

  /// Whether any library has to be told of the work, with `hold_back`.
  bool needs_holding_back() const { return !streams_.empty(); }

  /// Makes the libraries' later work wait for `fence`, which is null if the work has ended. The
  /// calling thread waits where a stream cannot.
  void hold_back(const std::shared_ptr<Fence>& fence) const;

 private:
  Memories operands_;
  Memories shared_;  ///< The memory that `streams_` come from, which keeps them valid.
  Streams streams_;
};

}  // namespace devferry::detail

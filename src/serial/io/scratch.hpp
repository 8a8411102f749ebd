#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "devferry/buffer.hpp"
#include "devferry/queue.hpp"
#include "runtime/backend.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {

/// The unit of staging memory. It is large enough for efficient device
/// transfers, a transpose's tiles, whole huge pages, and the page cache's large folios.
inline constexpr std::int64_t kChunkBytes = 2 * kMiB;

/// Whether chunks of `operand` pass through its device's pinned staging.
bool is_staged_on_device(const Buffer& operand);

/// One thread's staging memory, through which chunks pass between a file and arrays.
///
/// For a device behind a link, it is the device's own reused pinned staging, in several slots. A
/// chunk's transfers are only enqueued, so they overlap with the file I/O of the thread's other
/// chunks.
class Scratch {
 public:
  struct Slot {
    std::byte* bytes = nullptr;
    std::optional<Queue> queue = std::nullopt;  ///< For the transfers. If null, they must block.
  };

  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  /// Returns at least `nbytes` of ordinary memory, which stays valid until the next call. From half
  /// a chunk upwards it is on huge pages, which a disk fills and reads faster.
  std::byte* reserve(std::int64_t nbytes);

  /// Passes one chunk of `nbytes` to or from `operand`. `start` runs now, and may enqueue
  /// transfers. `finish`, if given, runs once those have ended: now, in a later call, or in
  /// `flush`.
  void pass(std::int64_t nbytes, const Buffer& operand,
            const std::function<void(const Slot&)>& start,
            std::function<void(std::byte*)> finish = nullptr);

  /// Completes every chunk.
  void flush();

 private:
  class Lane;

  Region region_;
  std::int64_t nbytes_ = 0;
  std::vector<std::unique_ptr<Lane>> lanes_;  ///< One for each device.
};

}  // namespace devferry::detail

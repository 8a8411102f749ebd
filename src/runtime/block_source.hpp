#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>

#include "devferry/error.hpp"
#include "runtime/backend.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail {

/// What a `Pool` allocates from. A block is active while it is in use, and held while it waits for
/// reuse.
class BlockSource {
 public:
  struct Request {
    std::int64_t nbytes = 0;
    bool exactly = false;  ///< The size is not rounded up.
    /// A temporary is allocated before its work can be refused for a graph capture. So it records
    /// no fence in every stream, and does without the blocks that need one.
    bool is_temporary = false;
  };

  virtual ~BlockSource() = default;

  /// A block that comes back when its keeper is released. Throws `OutOfMemoryError` without trying
  /// to make room.
  virtual Region lend(const Request& request) = 0;

  /// Whether the limit leaves room for `nbytes` beside the active blocks.
  virtual bool has_room(std::int64_t nbytes) = 0;

  /// Frees the held blocks.
  virtual void trim() = 0;

  virtual std::int64_t active_bytes() = 0;
  virtual std::int64_t held_bytes() = 0;

 protected:
  /// Rounds `nbytes` up. There are eight classes per power of two, so at most an eighth is wasted.
  static std::int64_t size_class(std::int64_t nbytes) {
    constexpr std::int64_t kSmallestStep = 256;
    const auto eighth =
        static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(nbytes)) / 8);
    return round_up(nbytes, std::max(eighth, kSmallestStep));
  }

  [[noreturn]] static void fail_pool_limit(std::int64_t nbytes, std::string_view spec,
                                           std::int64_t active, std::int64_t limit) {
    fail<OutOfMemoryError>("cannot allocate ", nbytes, " bytes: the pool on ", spec, " has ",
                           active, " in use and a limit of ", limit);
  }
};

}  // namespace devferry::detail

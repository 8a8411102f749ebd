#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "devferry/buffer.hpp"
#include "devferry/layout.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {

/// How work uses its bytes. `Write` promises to overwrite every element. Work that may leave some
/// elements unchanged must use `ReadWrite`.
enum class Mode : std::uint8_t { Read, Write, ReadWrite };

/// A range that covers a whole address space.
inline constexpr ByteRange kAllBytes{0, std::numeric_limits<std::int64_t>::max()};

/// The bytes of `memory` within its address space.
inline ByteRange range_of(const Memory& memory) {
  const std::int64_t start = position_of(memory).offset;
  return {start, start + memory.nbytes};
}

/// The bytes that some work uses, and how.
struct Footprint {
  const void* space = nullptr;  ///< The address space; see `Position`.
  ByteRange range = {};         ///< The bytes within `space`.
  Mode mode = Mode::Read;

  /// `span` is relative to the start of `buffer`.
  static Footprint of(const Buffer& buffer, ByteRange span, Mode mode);

  friend bool operator==(const Footprint&, const Footprint&) = default;

  bool reads() const { return mode != Mode::Write; }
  bool writes() const { return mode != Mode::Read; }
};

/// The footprint assumed for code that devferry cannot inspect: it may read any address.
inline constexpr Footprint kReadOfAllAddresses{nullptr, kAllBytes, Mode::Read};

/// One operand of some work. It keeps the memory alive.
struct Access : Footprint {
  std::shared_ptr<Memory> memory;
  /// Identifies which bytes of `range` are used: 0 if all are, and otherwise a hash of the layout,
  /// which is equal for accesses that use the same bytes.
  std::uint64_t pattern = 0;
  /// True if the destination has no valid contents until this write succeeds, because it is newly
  /// allocated or half written. It is then marked as damaged even if the work fails before writing
  /// anything.
  bool damages_if_refused = false;

  static Access of(const Buffer& buffer, const Layout& layout, Mode mode);
  static Access whole(const Buffer& buffer, Mode mode);

  friend bool operator==(const Access&, const Access&) = default;
};

using Accesses = std::vector<Access>;

/// Records whether work has started to write. This distinguishes work that failed halfway from work
/// that was refused, which leaves its destinations intact. Work with several steps calls `begin` as
/// soon as it has written to a destination, or a stream has accepted a command that will. Work with
/// one step need not call it, since that step either throws or succeeds.
class Writing {
 public:
  void begin() { has_begun_ = true; }
  bool has_begun() const { return has_begun_; }

 private:
  bool has_begun_ = false;
};

}  // namespace devferry::detail

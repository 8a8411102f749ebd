#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "devferry/buffer.hpp"
#include "devferry/layout.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {

/// `Write` promises to overwrite every element; work that may leave some alone is `ReadWrite`.
enum class Mode : std::uint8_t { Read, Write, ReadWrite };

/// Every byte that a space can have.
inline constexpr ByteRange kAllBytes{0, std::numeric_limits<std::int64_t>::max()};

/// The bytes that some work uses, and how.
struct Footprint {
  const void* space = nullptr;  ///< As in `Position`.
  ByteRange range = {};         ///< In `space`.
  Mode mode = Mode::Read;

  /// `span` counts from the start of `buffer`.
  static Footprint of(const Buffer& buffer, ByteRange span, Mode mode);

  friend bool operator==(const Footprint&, const Footprint&) = default;

  bool reads() const { return mode != Mode::Write; }
  bool writes() const { return mode != Mode::Read; }
};

/// What code may do that devferry cannot see into.
inline constexpr Footprint kReadOfAllAddresses{nullptr, kAllBytes, Mode::Read};

/// One operand of some work. It keeps the memory alive.
struct Access : Footprint {
  std::shared_ptr<Memory> memory;
  /// 0 if every byte of `range` is used. Otherwise equal for accesses that use the same ones.
  std::uint64_t pattern = 0;
  /// The bytes are worthless until this write has happened, because they are new or half written.
  /// So they count as damaged even if the work fails before it writes anything.
  bool is_essential = false;

  static Access of(const Buffer& buffer, const Layout& layout, Mode mode);
  static Access whole(const Buffer& buffer, Mode mode);

  friend bool operator==(const Access&, const Access&) = default;
};

using Accesses = std::vector<Access>;

/// Tells work that failed halfway from work that was refused, which leaves its destinations intact.
/// Work of several steps calls `begin` as soon as it has written to a destination, or a stream has
/// accepted a command that will. Work of one step need not: it either throws or succeeds.
class Writing {
 public:
  void begin() { has_begun_ = true; }
  bool has_begun() const { return has_begun_; }

 private:
  bool has_begun_ = false;
};

}  // namespace devferry::detail

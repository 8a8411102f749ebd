#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "devferry/buffer.hpp"
#include "devferry/layout.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {

/// `Write` promises to overwrite every element; work that may leave some alone is `ReadWrite`.
enum class Mode : std::uint8_t { Read, Write, ReadWrite };

/// One operand of some work. It keeps the memory alive.
struct Access {
  std::shared_ptr<Memory> memory;
  const void* space = nullptr;  ///< As in `Position`.
  ByteRange range = {};         ///< In `space`.
  Mode mode = Mode::Read;
  /// 0 if every byte of `range` is used. Otherwise equal for accesses that use the same ones.
  std::uint64_t pattern = 0;

  static Access of(const Buffer& buffer, const Layout& layout, Mode mode);
  static Access whole(const Buffer& buffer, Mode mode);

  friend bool operator==(const Access&, const Access&) = default;

  bool reads() const { return mode != Mode::Write; }
  bool writes() const { return mode != Mode::Read; }
};

using Accesses = std::vector<Access>;

}  // namespace devferry::detail

#pragma once

// Helpers that all exchange protocols share, whichever library owns the memory.

#include <memory>

#include "devferry/array.hpp"
#include "runtime/access.hpp"

namespace devferry::detail {

/// An array over a raw address on `device`. The offsets of `layout` are relative to `first`, and
/// may be negative.
Array array_at(void* first, const Layout& layout, const DType& dtype, const Device& device,
               bool readonly, std::shared_ptr<const void> owner);

/// The kind of access that another library may make to an array exported to it.
inline Mode consumer_mode(const Array& array) {
  return array.buffer().readonly() ? Mode::Read : Mode::ReadWrite;
}

}  // namespace devferry::detail

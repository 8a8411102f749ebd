#pragma once

// What every exchange protocol needs, whichever library lends the memory.

#include <memory>

#include "devferry/array.hpp"
#include "runtime/access.hpp"

namespace devferry::detail {

/// Elements at a raw address on `device`. `layout` counts from `first`, and may reach below it.
Array array_at(void* first, const Layout& layout, const DType& dtype, const Device& device,
               bool readonly, std::shared_ptr<const void> owner);

/// What another library may do with an array that is exported to it.
inline Mode consumer_mode(const Array& array) {
  return array.buffer().readonly() ? Mode::Read : Mode::ReadWrite;
}

}  // namespace devferry::detail

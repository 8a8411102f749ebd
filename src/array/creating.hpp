#pragma once

#include <cstdint>

#include "devferry/array.hpp"

namespace devferry::detail {

enum class InitialBytes : std::uint8_t { Uninitialized, Zeros };

/// A new array in `layout`, which is contiguous and at offset 0. If `placed_like` is given, the
/// array has its device and memory kind unless `placement` says otherwise.
Array create_array(const Layout& layout, DType dtype, InitialBytes initial,
                   const Placement& placement, const Buffer* placed_like = nullptr);

}  // namespace devferry::detail

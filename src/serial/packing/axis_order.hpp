#pragma once

// Files hold arrays in C order. These functions take an array, and the views of it, from its own
// order of axes to that one and back.

#include <cstdint>
#include <optional>

#include "devferry/layout.hpp"

namespace devferry::detail {

/// The axes from the largest stride to the smallest, or nothing if that is C order. Axes of extent
/// 1 count too, because PyTorch infers the memory format from their strides.
Dims axis_order_of(const Layout& layout);

/// A contiguous layout with that order of axes.
Layout compact_with_order(const Dims& shape, std::int64_t itemsize, const Dims& axis_order);

/// The layout that `view` has after the elements of `dense` are moved to `target`. `dense` must
/// contain `view`, and both it and `target` must start at byte 0. Returns nothing if `view` runs on
/// from one row into the next, because no strides can then describe it.
std::optional<Layout> follow(const Layout& view, const Layout& dense, const Layout& target);

}  // namespace devferry::detail

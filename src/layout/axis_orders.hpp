#pragma once

// The layouts of NumPy's operations that take an order of axes, such as `ravel` and `empty_like`.

#include <cstdint>
#include <optional>

#include "devferry/layout.hpp"

namespace devferry::detail {

/// NumPy's order "A": Fortran if `layout` is contiguous only in that order, else C.
Order closest_order(const Layout& layout);

/// `Layout::reshape`, with the elements counted in C or Fortran order.
Layout reshape(const Layout& layout, Dims shape, Order order);

/// A contiguous layout of `shape`. With `Order::Keep` its axes lie in memory as those of
/// `prototype` do, if it has as many.
Layout compact_like(const Layout& prototype, const Dims& shape, std::int64_t itemsize, Order order);

/// `layout` with its axes permuted, so that C order visits the elements as `order` does.
Layout in_c_order(const Layout& layout, Order order);

/// `layout` viewed in `shape`, if the two shapes differ only in axes of extent 1.
std::optional<Layout> with_unit_axes_of(const Layout& layout, const Dims& shape);

}  // namespace devferry::detail

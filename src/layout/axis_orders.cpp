#include "layout/axis_orders.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "support/text.hpp"

namespace devferry::detail {
namespace {

Dims axis_numbers(const Layout& layout) {
  Dims axes(layout.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Dims without_ones(const Dims& shape) {
  Dims kept;
  for (const std::int64_t extent : shape) {
    if (extent != 1) kept.push_back(extent);
  }
  return kept;
}

/// The axes from slowest to fastest, as NumPy's order "K" reads them. An axis that takes no step in
/// memory is never moved, but others may move past it.
Dims reading_order(const Layout& layout) {
  const auto step = [&](std::int64_t axis) {
    return layout.shape()[axis] == 1 ? 0 : std::abs(layout.strides()[axis]);
  };
  Dims axes = axis_numbers(layout);
  for (std::size_t from = axes.size(); from-- > 0;) {
    const std::int64_t own = step(axes[from]);
    std::size_t to = from;
    for (std::size_t next = from + 1; own != 0 && next < axes.size(); ++next) {
      const std::int64_t other = step(axes[next]);
      if (other == 0) continue;
      if (other <= own) break;
      to = next;
    }
    std::rotate(axes.begin() + from, axes.begin() + from + 1, axes.begin() + to + 1);
  }
  return axes;
}

}  // namespace

Order closest_order(const Layout& layout) {
  const bool is_fortran = layout.is_contiguous(Order::Fortran) && !layout.is_contiguous(Order::C);
  return is_fortran ? Order::Fortran : Order::C;
}

Layout reshape(const Layout& layout, Dims shape, Order order) {
  if (order != Order::Fortran) return layout.reshape(std::move(shape));
  // This checks the shape first, so that no message shows it reversed.
  const Layout wanted = layout.compacted(Order::C).reshape(std::move(shape));
  try {
    return layout.transpose().reshape(wanted.transpose().shape()).transpose();
  } catch (const std::invalid_argument&) {
    fail<std::invalid_argument>("reshape: shape ", layout.shape(), " with strides ",
                                layout.strides(), " cannot be viewed as ", wanted.shape(),
                                " in Fortran order; make a Fortran-order copy first");
  }
}

Layout compact_like(const Layout& prototype, const Dims& shape, std::int64_t itemsize,
                    Order order) {
  if (order != Order::Keep) return Layout::compact(shape, itemsize, order);
  if (shape.size() != prototype.rank()) return Layout::compact(shape, itemsize);
  if (prototype.is_contiguous(Order::C) || prototype.is_contiguous(Order::Fortran)) {
    return Layout::compact(shape, itemsize, closest_order(prototype));
  }
  Dims axes = axis_numbers(prototype);
  std::ranges::sort(axes, {}, [&](std::int64_t axis) {
    return std::pair(-std::abs(prototype.strides()[axis]), axis);
  });
  Dims inverse(axes.size());
  for (std::size_t i = 0; i < axes.size(); ++i) inverse[axes[i]] = static_cast<std::int64_t>(i);
  return Layout::compact(shape, itemsize).transpose(axes).compacted(Order::C).transpose(inverse);
}

Layout in_c_order(const Layout& layout, Order order) {
  if (order == Order::C) return layout;
  return order == Order::Fortran ? layout.transpose() : layout.transpose(reading_order(layout));
}

std::optional<Layout> with_unit_axes_of(const Layout& layout, const Dims& shape) {
  if (without_ones(layout.shape()) != without_ones(shape)) return std::nullopt;
  return layout.reshape(shape);
}

}  // namespace devferry::detail

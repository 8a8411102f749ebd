#include "serial/packing/axis_order.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <tuple>
#include <utility>

namespace devferry::detail {

Dims axis_order_of(const Layout& layout) {
  if (layout.rank() < 2 || layout.size() == 0) return {};
  // Axes of stride 0 have no place in memory, so they keep their positions.
  Dims moving;
  for (std::int64_t axis = 0; axis < std::ssize(layout.shape()); ++axis) {
    if (layout.strides()[axis] != 0) moving.push_back(axis);
  }
  Dims sorted = moving;
  std::ranges::sort(sorted, std::greater(), [&](std::int64_t axis) {
    return std::tuple(std::abs(layout.strides()[axis]), layout.shape()[axis] > 1, -axis);
  });
  if (sorted == moving) return {};
  Dims order(layout.rank());
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

Layout compact_with_order(const Dims& shape, std::int64_t itemsize, const Dims& axis_order) {
  if (axis_order.empty()) return Layout::compact(shape, itemsize);
  Dims permuted(shape.size());
  Dims inverse(shape.size());
  for (std::int64_t i = 0; i < std::ssize(shape); ++i) {
    permuted[i] = shape[axis_order[i]];
    inverse[axis_order[i]] = i;
  }
  return Layout::compact(std::move(permuted), itemsize).transpose(inverse);
}

std::optional<Layout> follow(const Layout& view, const Layout& dense, const Layout& target) {
  if (view == dense) return target;
  Dims strides(view.rank());
  std::int64_t offset = 0;
  // One axis of `dense` at a time, and last the bytes within an element.
  for (std::size_t axis = 0; axis <= dense.rank(); ++axis) {
    const bool is_byte = axis == dense.rank();
    const std::int64_t extent = is_byte ? dense.itemsize() : dense.shape()[axis];
    if (extent == 1) continue;
    const std::int64_t old_stride = is_byte ? 1 : dense.strides()[axis];
    const std::int64_t new_stride = is_byte ? 1 : target.strides()[axis];
    const auto index_at = [&](std::int64_t byte) {
      const std::int64_t place = byte / std::abs(old_stride) % extent;
      return old_stride < 0 ? extent - 1 - place : place;
    };

    const std::int64_t first = index_at(view.offset());
    ByteRange reached{first, first + (is_byte ? view.itemsize() : 1)};
    offset += first * new_stride;
    for (std::size_t i = 0; i < view.rank(); ++i) {
      if (view.shape()[i] == 1) continue;
      const std::int64_t step = index_at(view.offset() + view.strides()[i]) - first;
      if (step != 0 && view.shape()[i] > extent) return std::nullopt;
      (step < 0 ? reached.begin : reached.end) += step * (view.shape()[i] - 1);
      strides[i] += step * new_stride;
    }
    if (reached.begin < 0 || reached.end > extent) return std::nullopt;
  }
  if (view.itemsize() > dense.itemsize()) return std::nullopt;
  return Layout(view.shape(), std::move(strides), view.itemsize(), offset);
}

}  // namespace devferry::detail

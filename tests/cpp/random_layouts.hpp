#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "devferry/layout.hpp"

namespace devferry::testing {

/// The byte offset of every element, in C order.
inline std::vector<std::int64_t> element_offsets(const Layout& layout) {
  std::vector<std::int64_t> offsets{layout.offset()};
  for (std::size_t axis = 0; axis < layout.rank(); ++axis) {
    std::vector<std::int64_t> next;
    for (const std::int64_t offset : offsets) {
      for (std::int64_t i = 0; i < layout.shape()[axis]; ++i) {
        next.push_back(offset + (i * layout.strides()[axis]));
      }
    }
    offsets = std::move(next);
  }
  return offsets;
}

/// Seeded layouts whose lowest byte is at a small offset.
class RandomLayouts {
 public:
  explicit RandomLayouts(unsigned seed) : engine_(seed) {}

  std::int64_t between(std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution<std::int64_t>(low, high)(engine_);
  }

  Dims shape(std::int64_t max_extent, std::int64_t max_rank = 4) {
    Dims extents(between(0, max_rank));
    for (std::int64_t& extent : extents) extent = between(1, max_extent);
    return extents;
  }

  /// No two elements overlap, but axes are shuffled, reversed, stepped and padded.
  Layout disjoint(const Dims& shape, std::int64_t itemsize) {
    std::vector<std::size_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), engine_);
    Dims strides(shape.size());
    std::int64_t stride = itemsize;
    for (const std::size_t axis : order) {
      if (between(0, 3) == 0) stride += between(0, 1) == 0 ? stride : between(1, 3);
      strides[axis] = between(0, 3) == 0 ? -stride : stride;
      stride *= shape[axis];
    }
    return placed(Layout(shape, strides, itemsize));
  }

  /// Elements may also overlap or repeat.
  Layout arbitrary(const Dims& shape, std::int64_t itemsize) {
    if (between(0, 1) == 0) return disjoint(shape, itemsize);
    Dims strides(shape.size());
    for (std::int64_t& stride : strides) stride = between(0, 4) == 0 ? 0 : between(-40, 40);
    return placed(Layout(shape, strides, itemsize));
  }

 private:
  Layout placed(const Layout& layout) {
    const std::int64_t unit = between(0, 1) == 0 ? 1 : layout.itemsize();
    return layout.shifted((between(0, 9) * unit) - layout.span().begin);
  }

  std::mt19937 engine_;
};

}  // namespace devferry::testing

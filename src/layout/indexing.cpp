#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include "devferry/layout.hpp"
#include "support/text.hpp"

namespace devferry {
namespace {

using detail::fail;

struct Selection {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t step = 1;
};

Selection select(const Slice& slice, std::int64_t extent) {
  if (slice.step == 0) fail<std::invalid_argument>("slice step cannot be zero");
  const std::int64_t step = std::max(slice.step, -std::numeric_limits<std::int64_t>::max());
  const std::int64_t low = step > 0 ? 0 : -1;
  const std::int64_t high = low + extent;
  const auto position = [&](std::optional<std::int64_t> given, std::int64_t otherwise) {
    return given ? std::clamp(*given < 0 ? *given + extent : *given, low, high) : otherwise;
  };
  const std::int64_t first = position(slice.start, step > 0 ? low : high);
  const std::int64_t stop = position(slice.stop, step > 0 ? high : low);
  const std::int64_t distance = step > 0 ? stop - first : first - stop;
  if (distance <= 0) return {};
  return {first, ((distance - 1) / (step > 0 ? step : -step)) + 1, step};
}

/// The number of axes that the ellipsis covers. An index without one has an implied ellipsis at the
/// end.
std::size_t count_skipped_axes(std::span<const Index> indices, std::size_t rank) {
  std::size_t indexed = 0;
  std::size_t ellipses = 0;
  for (const Index& index : indices) {
    if (std::holds_alternative<Ellipsis>(index)) {
      ++ellipses;
    } else if (!std::holds_alternative<NewAxis>(index)) {
      ++indexed;
    }
  }
  if (ellipses > 1) fail<std::out_of_range>("an index can only have a single ellipsis ('...')");
  if (indexed > rank) {
    fail<std::out_of_range>("too many indices: the array has ", rank, " axes, but ", indexed,
                            " were indexed");
  }
  return rank - indexed;
}

}  // namespace

Layout Layout::index(std::span<const Index> indices) const {
  const std::size_t skipped = count_skipped_axes(indices, rank());
  Dims shape;
  Dims strides;
  std::int64_t offset = offset_;
  std::size_t axis = 0;
  const auto keep_axes_until = [&](std::size_t end) {
    for (; axis < end; ++axis) {
      shape.push_back(shape_[axis]);
      strides.push_back(strides_[axis]);
    }
  };

  for (const Index& index : indices) {
    if (const auto* position = std::get_if<std::int64_t>(&index)) {
      if (*position < -shape_[axis] || *position >= shape_[axis]) {
        fail<std::out_of_range>("index ", *position, " is out of bounds for axis ", axis,
                                " with size ", shape_[axis]);
      }
      offset += (*position < 0 ? *position + shape_[axis] : *position) * strides_[axis];
      ++axis;
    } else if (const auto* slice = std::get_if<Slice>(&index)) {
      const Selection selection = select(*slice, shape_[axis]);
      offset += selection.first * strides_[axis];
      shape.push_back(selection.count);
      // Only a step that selects a single element can overflow, and then the stride is unused.
      std::int64_t stride = 0;
      const bool overflows = __builtin_mul_overflow(selection.step, strides_[axis], &stride) ||
                             stride == std::numeric_limits<std::int64_t>::min();
      strides.push_back(overflows ? strides_[axis] : stride);
      ++axis;
    } else if (std::holds_alternative<NewAxis>(index)) {
      shape.push_back(1);
      strides.push_back(0);
    } else {
      keep_axes_until(axis + skipped);
    }
  }
  keep_axes_until(rank());
  if (shape.size() > kMaxRank) {
    fail<std::out_of_range>("an array has at most 64 axes, but the index gives ", shape.size());
  }
  // An empty array keeps its offset, because its strides may point outside its buffer.
  return {std::move(shape), std::move(strides), itemsize_, nbytes() == 0 ? offset_ : offset};
}

}  // namespace devferry

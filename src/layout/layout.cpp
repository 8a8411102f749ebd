#include "devferry/layout.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <stdexcept>
#include <utility>

#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry {
namespace {

using detail::checked_add;
using detail::checked_mul;
using detail::fail;
using std::invalid_argument;

/// Axis numbers from the one that varies slowest in memory to the one that varies fastest.
Dims axes_in_order(const Dims& strides, Order order) {
  Dims axes;
  for (std::size_t i = 0; i < strides.size(); ++i) axes.push_back(static_cast<std::int64_t>(i));
  if (order == Order::Fortran) std::ranges::reverse(axes);
  if (order == Order::Keep) {
    // A broadcast axis has no stride to sort by, so it keeps its position.
    Dims placed;
    for (const std::int64_t axis : axes) {
      if (strides[axis] != 0) placed.push_back(axis);
    }
    std::ranges::sort(placed, {},
                      [&](std::int64_t axis) { return std::pair(-std::abs(strides[axis]), axis); });
    const std::int64_t* next = placed.begin();
    for (std::int64_t& axis : axes) {
      if (strides[axis] != 0) axis = *next++;
    }
  }
  return axes;
}

Layout compact_in_order(Dims shape, std::int64_t itemsize, const Dims& axes) {
  Dims strides(shape.size());
  std::int64_t stride = itemsize;
  for (std::size_t i = axes.size(); i-- > 0;) {
    strides[axes[i]] = stride;
    stride = checked_mul(stride, std::max<std::int64_t>(shape[axes[i]], 1));
  }
  return {std::move(shape), std::move(strides), itemsize};
}

/// Replaces a -1 in `shape`, and checks that it holds `size` elements.
void complete_shape(Dims& shape, std::int64_t size) {
  std::int64_t known = 1;
  std::int64_t* unknown = nullptr;
  for (std::int64_t& extent : shape) {
    if (extent >= 0) {
      known = checked_mul(known, extent);
    } else if (extent == -1 && unknown == nullptr) {
      unknown = &extent;
    } else {
      fail<invalid_argument>("reshape: ", shape, " may have one -1 and no other negative extent");
    }
  }
  if (unknown != nullptr ? known == 0 || size % known != 0 : known != size) {
    fail<invalid_argument>("reshape: cannot reshape ", size, " elements into shape ", shape);
  }
  if (unknown != nullptr) *unknown = size / known;
}

}  // namespace

Layout::Layout(Dims shape, Dims strides, std::int64_t itemsize, std::int64_t offset)
    : shape_(std::move(shape)), strides_(std::move(strides)), itemsize_(itemsize), offset_(offset) {
  if (rank() > kMaxRank) fail<invalid_argument>("an array has at most 64 axes, not ", rank());
  if (strides_.size() != rank()) {
    fail<invalid_argument>("strides ", strides_, " need one entry per axis of shape ", shape_);
  }
  if (itemsize < 0) fail<invalid_argument>("item size ", itemsize, " is negative");

  // The overflow checks treat an empty axis as having extent 1, so that no view of this layout can
  // overflow either.
  std::int64_t bytes = std::max<std::int64_t>(itemsize, 1);
  span_ = {offset, checked_add(offset, itemsize)};
  for (std::size_t i = 0; i < rank(); ++i) {
    if (shape_[i] < 0) fail<invalid_argument>("shape ", shape_, " has a negative extent");
    if (strides_[i] == std::numeric_limits<std::int64_t>::min()) {
      fail<invalid_argument>("strides ", strides_, " are too big");
    }
    const std::int64_t extent = std::max<std::int64_t>(shape_[i], 1);
    bytes = checked_mul(bytes, extent);
    size_ *= shape_[i];
    const std::int64_t reach = checked_mul(extent - 1, strides_[i]);
    std::int64_t& edge = reach < 0 ? span_.begin : span_.end;
    edge = checked_add(edge, reach);
  }
  checked_add(span_.end, checked_mul(span_.begin, -1));
  if (nbytes() == 0) span_ = {offset, offset};
}

Layout Layout::compact(Dims shape, std::int64_t itemsize, Order order) {
  const Dims axes = axes_in_order(shape, order == Order::Fortran ? order : Order::C);
  return compact_in_order(std::move(shape), itemsize, axes);
}

bool Layout::is_contiguous(Order order) const {
  if (nbytes() == 0) return true;
  const Dims axes = axes_in_order(strides_, order);
  std::int64_t expected = itemsize_;
  for (std::size_t i = axes.size(); i-- > 0;) {
    if (shape_[axes[i]] != 1 && strides_[axes[i]] != expected) return false;
    expected *= shape_[axes[i]];
  }
  return true;
}

Layout Layout::compacted(Order order) const { return compacted(order, itemsize_); }

Layout Layout::compacted(Order order, std::int64_t itemsize) const {
  if (order == Order::Keep && is_contiguous(Order::C)) order = Order::C;
  return compact_in_order(shape_, itemsize, axes_in_order(strides_, order));
}

Layout Layout::shifted(std::int64_t bytes) const {
  return {shape_, strides_, itemsize_, checked_add(offset_, bytes)};
}

Layout Layout::transpose() const { return transpose(axes_in_order(strides_, Order::Fortran)); }

Layout Layout::transpose(const Dims& axes) const {
  const auto count = static_cast<std::int64_t>(rank());
  Dims shape;
  Dims strides;
  std::uint64_t seen = 0;
  for (std::int64_t axis : axes) {
    if (axis < 0) axis += count;
    if (axis < 0 || axis >= count || ((seen >> axis) & 1U) != 0) break;
    seen |= std::uint64_t{1} << axis;
    shape.push_back(shape_[axis]);
    strides.push_back(strides_[axis]);
  }
  if (axes.size() != rank() || shape.size() != rank()) {
    fail<invalid_argument>("transpose: ", axes, " is not a permutation of ", count, " axes");
  }
  return {std::move(shape), std::move(strides), itemsize_, offset_};
}

Layout Layout::reshape(Dims shape) const {
  complete_shape(shape, size_);
  if (is_contiguous()) return compact(std::move(shape), itemsize_).shifted(offset_);

  // Work from the innermost axis outwards. Each new axis is split off an evenly strided group of
  // old axes. Whenever the new extent does not divide what is left of the group, the next old axis
  // is merged into it.
  Dims strides(shape.size());
  std::size_t old_axis = rank();
  std::int64_t left = 1;
  std::int64_t stride = itemsize_;
  for (std::size_t i = shape.size(); i-- > 0;) {
    while (left % shape[i] != 0) {
      --old_axis;
      if (shape_[old_axis] == 1) continue;
      if (left == 1) {
        stride = strides_[old_axis];
      } else if (strides_[old_axis] != checked_mul(stride, left)) {
        fail<invalid_argument>("reshape: shape ", shape_, " with strides ", strides_,
                               " cannot be viewed as ", shape, "; make a C-order copy first");
      }
      left *= shape_[old_axis];
    }
    strides[i] = stride;
    left /= shape[i];
    stride = checked_mul(stride, shape[i]);
  }
  return {std::move(shape), std::move(strides), itemsize_, offset_};
}

Layout Layout::reinterpret(std::int64_t itemsize) const {
  if (itemsize == itemsize_) return *this;
  if (rank() == 0) fail<invalid_argument>("view: a 0-d array cannot change its item size");
  if (shape_.back() != 1 && size_ != 0 && strides_.back() != itemsize_) {
    fail<invalid_argument>("view: to change the item size the last axis must be contiguous, but ",
                           "its stride is ", strides_.back(), " for items of ", itemsize_,
                           " bytes");
  }
  const std::int64_t row = shape_.back() * itemsize_;
  if (itemsize <= 0 || (itemsize < itemsize_ ? itemsize_ : row) % itemsize != 0) {
    fail<invalid_argument>("view: a last axis of ", shape_.back(), " items of ", itemsize_,
                           " bytes does not divide into items of ", itemsize, " bytes");
  }
  Dims shape = shape_;
  Dims strides = strides_;
  shape.back() = row / itemsize;
  strides.back() = itemsize;
  return {std::move(shape), std::move(strides), itemsize, offset_};
}

Layout Layout::broadcast_to(const Dims& shape) const {
  Dims strides(shape.size());
  for (std::size_t back = 1; back <= rank(); ++back) {
    const std::size_t axis = rank() - back;
    if (back <= shape.size() && shape_[axis] == shape[shape.size() - back]) {
      strides[shape.size() - back] = strides_[axis];
    } else if (shape_[axis] != 1) {
      fail<invalid_argument>("could not broadcast shape ", shape_, " into shape ", shape);
    }
  }
  return {shape, std::move(strides), itemsize_, offset_};
}

}  // namespace devferry

#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <variant>

#include "devferry/detail/small_vector.hpp"

namespace devferry {

/// One number per axis: extents, byte strides or axis numbers.
using Dims = detail::SmallVector<std::int64_t, 6>;

inline constexpr std::size_t kMaxRank = 64;

/// The order of axes in memory. `Keep` follows an existing array's, like NumPy's "K".
enum class Order : std::uint8_t { C, Fortran, Keep };

/// `start:stop:step`, with Python's meaning.
struct Slice {
  std::optional<std::int64_t> start = std::nullopt;
  std::optional<std::int64_t> stop = std::nullopt;
  std::int64_t step = 1;
};
struct NewAxis {};
struct Ellipsis {};

/// One entry of a NumPy basic index.
using Index = std::variant<std::int64_t, Slice, NewAxis, Ellipsis>;

/// The bytes `[begin, end)`.
struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
  bool intersects(ByteRange other) const { return begin < other.end && other.begin < end; }
  friend bool operator==(const ByteRange&, const ByteRange&) = default;
};

/// Where each element of an array lies in its buffer. Strides and the offset count bytes, and may
/// be negative, zero or unaligned. No byte count or position of a `Layout` overflows 64 bits.
class Layout {
 public:
  /// Throws `std::invalid_argument` for a negative extent, a rank above 64, or an overflow.
  Layout(Dims shape, Dims strides, std::int64_t itemsize, std::int64_t offset = 0);

  /// A contiguous layout in C or Fortran order.
  static Layout compact(Dims shape, std::int64_t itemsize, Order order = Order::C);

  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  std::int64_t itemsize() const { return itemsize_; }
  std::int64_t offset() const { return offset_; }
  std::size_t rank() const { return shape_.size(); }
  std::int64_t size() const { return size_; }
  std::int64_t nbytes() const { return size_ * itemsize_; }

  /// The range from the lowest byte of any element to just past the highest. Empty if the layout
  /// has no bytes.
  ByteRange span() const { return span_; }

  /// Whether the elements are contiguous in `order`. `Keep` accepts any order of axes.
  bool is_contiguous(Order order = Order::C) const;

  /// A contiguous layout of the same shape, at offset 0.
  Layout compacted(Order order) const;
  /// The same, for elements of another size.
  Layout compacted(Order order, std::int64_t itemsize) const;

  /// The same elements, `bytes` further into the buffer.
  Layout shifted(std::int64_t bytes) const;

  /// NumPy's basic indexing. Throws `std::out_of_range` where NumPy raises `IndexError`.
  Layout index(std::span<const Index> indices) const;
  Layout index(std::initializer_list<Index> indices) const {
    return index(std::span(indices.begin(), indices.size()));
  }

  /// Reverses the axes, or permutes them into the given order.
  Layout transpose() const;
  Layout transpose(const Dims& axes) const;

  /// One extent may be -1. Throws `std::invalid_argument` where NumPy would have to copy.
  Layout reshape(Dims shape) const;

  /// Views the same bytes as items of another size, resizing the last axis as NumPy's `view` does.
  Layout reinterpret(std::int64_t itemsize) const;

  /// Repeats elements to fill `shape`, by the rules of NumPy's assignment.
  Layout broadcast_to(const Dims& shape) const;

  friend bool operator==(const Layout&, const Layout&) = default;

 private:
  Dims shape_;
  Dims strides_;
  std::int64_t itemsize_;
  std::int64_t offset_;
  std::int64_t size_ = 1;
  ByteRange span_;
};

}  // namespace devferry

#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

#include "devferry/buffer.hpp"
#include "devferry/dtype.hpp"
#include "devferry/layout.hpp"
#include "devferry/placement.hpp"

namespace devferry {

/// Typed elements in any strided layout over a buffer. A cheap handle: copies and the views that
/// its methods return share the buffer.
class Array {
 public:
  /// Throws `std::invalid_argument` unless every element lies inside `buffer`.
  Array(Buffer buffer, DType dtype, Layout layout);

  /// All of `buffer`, as `uint8`.
  explicit Array(const Buffer& buffer);

  /// New, uninitialized elements in C order, or in a buffer just large enough for `layout`.
  static Array empty(Dims shape, DType dtype, const Placement& placement = {});
  static Array empty(const Layout& layout, DType dtype, const Placement& placement = {});

  /// New elements in C order, with every byte zero.
  static Array zeros(Dims shape, DType dtype, const Placement& placement = {});

  /// A one-dimensional view of host memory, on the terms of `Buffer::wrap`.
  template <class T, std::size_t N>
  static Array wrap(std::span<T, N> values, std::shared_ptr<const void> owner = nullptr) {
    using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
    const std::span<Byte> bytes(reinterpret_cast<Byte*>(values.data()), values.size_bytes());
    return {Buffer::wrap(bytes, std::move(owner)), DType::of<std::remove_const_t<T>>(),
            Layout::compact({static_cast<std::int64_t>(values.size())}, sizeof(T))};
  }

  const Buffer& buffer() const { return buffer_; }
  const DType& dtype() const { return dtype_; }
  const Layout& layout() const { return layout_; }
  const Dims& shape() const { return layout_.shape(); }
  const Device& device() const { return buffer_.device(); }

  /// Views, with the meaning and errors of the `Layout` methods.
  Array index(std::initializer_list<Index> indices) const { return with(layout_.index(indices)); }
  Array transpose() const { return with(layout_.transpose()); }
  Array transpose(const Dims& axes) const { return with(layout_.transpose(axes)); }
  Array reshape(Dims shape) const { return with(layout_.reshape(std::move(shape))); }
  Array view(const DType& dtype) const {
    return {buffer_, dtype, layout_.reinterpret(dtype.itemsize())};
  }

  /// The same buffer and type in another layout.
  Array with(Layout layout) const { return {buffer_, dtype_, std::move(layout)}; }

  /// A compact copy, on this array's device and of its kind unless `placement` says otherwise.
  Array copy(Order order = Order::Keep, const Placement& placement = {}) const;

 private:
  Buffer buffer_;
  DType dtype_;
  Layout layout_;
};

/// A compact copy in the host's byte order that keeps the order of axes in memory.
Array to_device(const Array& source, const Placement& placement = {});

}  // namespace devferry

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

/// A typed, strided view of a buffer. It is a cheap handle: copies of it, and the views that its
/// methods return, share the buffer.
class Array {
 public:
  /// Throws `std::invalid_argument` unless every element lies inside `buffer`.
  Array(Buffer buffer, DType dtype, Layout layout);

  /// A `uint8` view of all of `buffer`.
  explicit Array(const Buffer& buffer);

  /// Allocates an uninitialized array, either in C order or with `layout` in a buffer that is just
  /// large enough for it.
  static Array empty(Dims shape, DType dtype, const Placement& placement = {});
  static Array empty(const Layout& layout, DType dtype, const Placement& placement = {});

  /// Allocates an array in C order, with every byte zero.
  static Array zeros(Dims shape, DType dtype, const Placement& placement = {});

  /// A one-dimensional view of host memory. The lifetime rules of `Buffer::wrap` apply.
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

  /// These return views. Each behaves, and throws, like the corresponding `Layout` method.
  Array index(std::initializer_list<Index> indices) const { return with(layout_.index(indices)); }
  Array transpose() const { return with(layout_.transpose()); }
  Array transpose(const Dims& axes) const { return with(layout_.transpose(axes)); }
  Array reshape(Dims shape) const { return with(layout_.reshape(std::move(shape))); }
  Array view(const DType& dtype) const {
    return {buffer_, dtype, layout_.reinterpret(dtype.itemsize())};
  }

  /// The same buffer and type in another layout.
  Array with(Layout layout) const { return {buffer_, dtype_, std::move(layout)}; }

  /// A compact copy. It has this array's device and memory kind unless `placement` says otherwise.
  Array copy(Order order = Order::Keep, const Placement& placement = {}) const;

  /// Like `copy`, with the values converted to `dtype` as `Casting::Unsafe` allows.
  Array astype(const DType& dtype, Order order = Order::Keep,
               const Placement& placement = {}) const;

 private:
  Buffer buffer_;
  DType dtype_;
  Layout layout_;
};

/// A compact copy in the host's byte order that keeps the order of axes in memory.
Array to_device(const Array& source, const Placement& placement = {});

/// A compact copy with the values converted to `dtype`, as `Casting::Unsafe` allows.
Array to_device(const Array& source, const DType& dtype, Order order = Order::Keep,
                const Placement& placement = {});

}  // namespace devferry

#include "devferry/array.hpp"

#include <stdexcept>
#include <utility>

#include "array/copying.hpp"
#include "array/creating.hpp"
#include "devferry/copy.hpp"
#include "layout/casting.hpp"
#include "runtime/placing.hpp"
#include "support/text.hpp"

namespace devferry {
namespace {

const DType& byte_type() {
  static const DType type("uint8");
  return type;
}

Array compact_copy(const Array& src, const DType& dtype, Order order, const Placement& placement,
                   const Buffer* placed_like) {
  const Layout layout = src.layout().compacted(order, dtype.itemsize());
  Array fresh(detail::allocate(layout.nbytes(), 0, placement, placed_like), dtype, layout);
  detail::initialize(fresh, src, placement.queue);
  return fresh;
}

}  // namespace

Array detail::create_array(const Layout& layout, DType dtype, InitialBytes initial,
                           const Placement& placement, const Buffer* placed_like) {
  Array array(allocate(layout.nbytes(), 0, placement, placed_like), std::move(dtype), layout);
  if (initial == InitialBytes::Zeros && !array.buffer().memory()->region.zeroed) {
    devferry::fill(array.buffer(), 0, placement.queue);
  }
  return array;
}

Array::Array(Buffer buffer, DType dtype, Layout layout)
    : buffer_(std::move(buffer)), dtype_(std::move(dtype)), layout_(std::move(layout)) {
  if (layout_.itemsize() != dtype_.itemsize()) {
    detail::fail<std::invalid_argument>("Array: the layout has items of ", layout_.itemsize(),
                                        " bytes, but ", dtype_.name(), " has ", dtype_.itemsize());
  }
  const ByteRange span = layout_.span();
  if (span.begin < 0 || span.end > buffer_.nbytes()) {
    detail::fail<std::invalid_argument>("Array: shape ", layout_.shape(), " with strides ",
                                        layout_.strides(), " at offset ", layout_.offset(),
                                        " covers bytes ", span.begin, " to ", span.end,
                                        ", outside a buffer of ", buffer_.nbytes(), " bytes");
  }
}

Array::Array(const Buffer& buffer)
    : Array(buffer, byte_type(), Layout({buffer.nbytes()}, {1}, 1)) {}

Array Array::empty(Dims shape, DType dtype, const Placement& placement) {
  const Layout layout = Layout::compact(std::move(shape), dtype.itemsize());
  return empty(layout, std::move(dtype), placement);
}

Array Array::empty(const Layout& layout, DType dtype, const Placement& placement) {
  const ByteRange span = layout.span();
  return {Buffer(span.size(), placement), std::move(dtype), layout.shifted(-span.begin)};
}

Array Array::zeros(Dims shape, DType dtype, const Placement& placement) {
  const Layout layout = Layout::compact(std::move(shape), dtype.itemsize());
  return detail::create_array(layout, std::move(dtype), detail::InitialBytes::Zeros, placement);
}

Array Array::copy(Order order, const Placement& placement) const {
  return compact_copy(*this, dtype_, order, placement, &buffer_);
}

Array Array::astype(const DType& dtype, Order order, const Placement& placement) const {
  detail::require_cast(dtype, dtype_, Casting::Unsafe, "astype");
  return compact_copy(*this, dtype, order, placement, &buffer_);
}

Array to_device(const Array& source, const DType& dtype, Order order, const Placement& placement) {
  detail::require_cast(dtype, source.dtype(), Casting::Unsafe, "to_device");
  return compact_copy(source, dtype, order, placement, nullptr);
}

Array to_device(const Array& source, const Placement& placement) {
  return compact_copy(source, source.dtype().native(), Order::Keep, placement, nullptr);
}

}  // namespace devferry

#include "devferry/copy.hpp"

#include <stdexcept>

#include "array/copying.hpp"
#include "array/prepared_copy.hpp"
#include "array/route.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/placing.hpp"
#include "runtime/running.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {
namespace {

void assign_fresh(const Array& fresh, const Array& src, const std::optional<Queue>& queue) {
  PreparedCopy::run_once(fresh, src, Casting::Unsafe, queue, PreparedCopy::Destination::Fresh);
}

}  // namespace

bool is_ready(const Array& array, Mode mode) {
  return !may_have_foreign_work(*array.buffer().memory()) &&
         is_ready(Footprint::of(array.buffer(), array.layout().span(), mode));
}

void wait_for_queues(const Array& array, Mode mode, Use use) {
  array.device().state().check_usable();
  if (!is_ready(array, mode)) prepare_export(Access::of(array.buffer(), array.layout(), mode), use);
}

Array claim(const Array& array, Mode mode) {
  wait_for_queues(array, mode, Use::BlockingCall);
  return {without_sharers(array.buffer()), array.dtype(), array.layout()};
}

void initialize(const Array& fresh, const Array& src, const std::optional<Queue>& queue) {
  const DType& dtype = fresh.dtype();
  if (dtype.has_padding()) {
    const DType bytes = DType::custom("bytes", dtype.itemsize(), {{0, dtype.itemsize()}});
    assign_fresh(fresh.view(bytes), src.view(bytes), queue);
    if (dtype == src.dtype()) return;
  }
  assign_fresh(fresh, src, queue);
}

}  // namespace detail

void copy(const Array& dst, const Array& src, const std::optional<Queue>& queue) {
  copy(dst, src, Casting::Equiv, queue);
}

void copy(const Array& dst, const Array& src, Casting casting, const std::optional<Queue>& queue) {
  using detail::PreparedCopy;
  PreparedCopy::run_once(dst, src, casting, queue, PreparedCopy::Destination::InUse);
}

std::string explain(const Array& dst, const Array& src, Casting casting) {
  detail::Explanation explanation;
  detail::PreparedCopy(dst, src, casting).explain(explanation);
  explanation.add_places(*dst.buffer().memory(), *src.buffer().memory());
  return explanation.text();
}

void copy(const Buffer& dst, const Buffer& src, const std::optional<Queue>& queue) {
  if (src.nbytes() > dst.nbytes()) {
    detail::fail<std::invalid_argument>("copy: ", src.nbytes(), " bytes do not fit into ",
                                        dst.nbytes());
  }
  const Array bytes(src);
  copy(Array(dst, bytes.dtype(), bytes.layout()), bytes, queue);
}

Buffer clone(const Buffer& src, const Placement& placement) {
  Buffer fresh = detail::allocate(src.nbytes(), src.alignment(), placement, &src);
  detail::initialize(Array(fresh), Array(src), placement.queue);
  return fresh;
}

void fill(const Buffer& dst, std::uint8_t value, const std::optional<Queue>& queue) {
  if (dst.readonly()) detail::fail<std::invalid_argument>("fill: the buffer is read-only");
  if (dst.nbytes() == 0) return;
  if (is_on_host(*dst.memory())) {
    const auto byte = std::make_shared<const std::uint8_t>(value);
    copy(Array(dst), Array::wrap(std::span(byte.get(), 1), byte), queue);
    return;
  }
  detail::run_on_device(
      dst.device(), queue, {detail::Access::whole(dst, detail::Mode::Write)},
      [start = dst.memory()->region.start, nbytes = dst.nbytes(), value](
          detail::Stream& stream, detail::Writing&) { stream.fill(start, nbytes, value); });
}

void copy_ptr_to_host(const void* pointer, std::span<std::byte> out, const Device& device,
                      const std::optional<Queue>& queue) {
  const Buffer host = Buffer::wrap(out);
  copy(host, Buffer::from_pointer(const_cast<void*>(pointer), host.nbytes(), device), queue);
}

void copy_host_to_ptr(std::span<const std::byte> data, void* pointer, const Device& device,
                      const std::optional<Queue>& queue) {
  const Buffer host = Buffer::wrap(data);
  copy(Buffer::from_pointer(pointer, host.nbytes(), device), host, queue);
}

}  // namespace devferry

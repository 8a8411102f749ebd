#include "devferry/copy.hpp"

#include <stdexcept>
#include <utility>
#include <vector>

#include "array/assignment.hpp"
#include "array/copying.hpp"
#include "array/route.hpp"
#include "array/step.hpp"
#include "devferry/error.hpp"
#include "hostcopy/hostcopy.hpp"
#include "runtime/damage.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/placing.hpp"
#include "runtime/registry.hpp"
#include "runtime/running.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {
namespace {

/// Copies `src` to a compact temporary, allocated directly on its device, or on `cpu` if `src` is
/// in host memory.
Array copy_to_temporary(const Array& src, const std::optional<Queue>& queue) {
  const Layout layout = src.layout().compacted(Order::Keep);
  const Device& device = is_on_host(*src.buffer().memory()) ? cpu_device() : src.device();
  Array temporary(allocate_buffer(device, layout.nbytes(), MemoryKind::Device), src.dtype(),
                  layout);
  initialize(temporary, src, queue);
  return temporary;
}

/// Call this while handling the failure of a step that follows others. The step may have been
/// refused before its access was recorded. The earlier steps end first, because their success
/// clears marks.
void mark_half_written(const Access& written) {
  finish_conflicts(written);
  record_refusal({&written, 1}, std::current_exception());
}

/// For `damages_if_refused`, see `Access`.
void assign(const Array& dst, const Array& src, Casting casting, const std::optional<Queue>& queue,
            bool damages_if_refused) {
  const Assignment assignment(dst, src, casting);
  if (assignment.is_empty()) return;
  const Memory& to = *dst.buffer().memory();
  const Memory& from = *src.buffer().memory();
  to.device.state().check_usable();
  from.device.state().check_usable();
  if (assignment.overlaps()) {
    assign(dst, copy_to_temporary(src, queue), casting, queue, damages_if_refused);
    return;
  }
  if (!queue && is_on_host(to) && is_on_host(from) && is_ready(dst, Mode::Write) &&
      is_ready(src, Mode::Read)) {
    assignment.for_each_plan([&](const CopyPlan& plan) {
      hostcopy::run(plan, to.region.start.address, from.region.start.address);
    });
    return;
  }

  const Access read = Access::of(src.buffer(), src.layout(), Mode::Read);
  std::vector<Step> steps;
  assignment.for_each_plan(
      [&](const CopyPlan& plan) { steps.emplace_back(plan, to, read, queue); });
  Access written = Access::of(dst.buffer(), dst.layout(), Mode::Write);
  written.damages_if_refused = damages_if_refused;
  for (Step& step : steps) {
    try {
      std::move(step).run(written);
    } catch (const Error&) {
      if (&step != &steps.front()) mark_half_written(written);
      throw;
    }
    // The plans for a record's later fields only complete the first one's write, so they must not
    // clear the damage mark if it failed.
    written.mode = Mode::ReadWrite;
    written.damages_if_refused = true;
  }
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
    assign(fresh.view(bytes), src.view(bytes), Casting::Equiv, queue, true);
    if (dtype == src.dtype()) return;
  }
  assign(fresh, src, Casting::Unsafe, queue, true);
}

}  // namespace detail

void copy(const Array& dst, const Array& src, const std::optional<Queue>& queue) {
  copy(dst, src, Casting::Equiv, queue);
}

void copy(const Array& dst, const Array& src, Casting casting, const std::optional<Queue>& queue) {
  detail::assign(dst, src, casting, queue, false);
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

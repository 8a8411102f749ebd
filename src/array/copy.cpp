#include "devferry/copy.hpp"

#include <stdexcept>
#include <utility>

#include "array/assignment.hpp"
#include "array/copy_kernels.hpp"
#include "array/copying.hpp"
#include "array/mapped.hpp"
#include "array/pitched.hpp"
#include "array/route.hpp"
#include "array/staged.hpp"
#include "hostcopy/hostcopy.hpp"
#include "runtime/placing.hpp"
#include "runtime/queue_state.hpp"
#include "runtime/registry.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {
namespace {

void run_between_peers(const CopyPlan& plan, const Memory& dst, const Memory& src,
                       const std::optional<Queue>& queue, Accesses accesses) {
  if (!plan.axes.empty()) {
    run_job(queue, std::move(accesses),
            [plan, &dst, &src](Writing& writing) { copy_between_peers(plan, dst, src, writing); });
    return;
  }
  const PeerTransfer transfer{{&dst.device.state().context(), dst.region.start + plan.dst_offset},
                              {&src.device.state().context(), src.region.start + plan.src_offset},
                              plan.run};
  run_on_device(queue && queue->device() == dst.device ? dst.device : src.device, queue,
                std::move(accesses),
                [transfer](Stream& stream, Writing&) { stream.transfer_between_peers(transfer); });
}

void run_plan(const CopyPlan& plan, const Memory& dst, const Memory& src,
              const std::optional<Queue>& queue, Accesses accesses) {
  const Route route = choose_route(plan, dst, src);
  if (route == Route::Peer) {
    run_between_peers(plan, dst, src, queue, std::move(accesses));
    return;
  }
  if (route == Route::Host || route == Route::Staged) {
    // The accesses keep both memories alive.
    run_job(queue, std::move(accesses), [route, plan, &dst, &src](Writing& writing) {
      (route == Route::Host ? copy_on_host : copy_staged)(plan, dst, src, writing);
    });
    return;
  }

  const Device& device = moving_device(dst, src);
  const Location to = location_for(device.state(), dst);
  const Location from = location_for(device.state(), src);
  if (route == Route::Kernel) {
    KernelCopy kernel(plan, to, from);
    kernel.prepare(device.state());
    run_on_device(device, queue, std::move(accesses),
                  [kernel = std::move(kernel)](Stream& stream, Writing& writing) {
                    kernel.enqueue(stream, writing);
                  });
  } else {
    run_on_device(device, queue, std::move(accesses),
                  [pitched = PitchedCopy(plan, to, from, device.state().context())](
                      Stream& stream, Writing& writing) { pitched.enqueue(stream, writing); });
  }
}

/// Builds the kernels that `assignment` needs in advance, so that a build cannot fail halfway
/// through the copy.
void build_kernels(const Assignment& assignment, const Memory& dst, const Memory& src) {
  assignment.for_each_plan([&](const CopyPlan& plan) {
    if (choose_route(plan, dst, src) != Route::Kernel) return;
    DeviceState& device = moving_device(dst, src).state();
    KernelCopy(plan, location_for(device, dst), location_for(device, src)).prepare(device);
  });
}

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

/// For `damages_if_refused`, see `Access`.
void assign(const Array& dst, const Array& src, const std::optional<Queue>& queue,
            bool damages_if_refused) {
  const Assignment assignment(dst, src);
  if (assignment.is_empty()) return;
  const Memory& to = *dst.buffer().memory();
  const Memory& from = *src.buffer().memory();
  to.device.state().check_usable();
  from.device.state().check_usable();
  if (assignment.overlaps()) {
    assign(dst, copy_to_temporary(src, queue), queue, damages_if_refused);
    return;
  }
  if (!queue && is_on_host(to) && is_on_host(from) && is_ready(dst, Mode::Write) &&
      is_ready(src, Mode::Read)) {
    assignment.for_each_plan([&](const CopyPlan& plan) {
      hostcopy::run(plan, to.region.start.address, from.region.start.address);
    });
    return;
  }

  if (dst.dtype().parts().size() > 1) build_kernels(assignment, to, from);
  Access written = Access::of(dst.buffer(), dst.layout(), Mode::Write);
  written.damages_if_refused = damages_if_refused;
  const Access read = Access::of(src.buffer(), src.layout(), Mode::Read);
  assignment.for_each_plan([&](const CopyPlan& plan) {
    run_plan(plan, to, from, queue, {written, read});
    // The plans for a record's later fields only complete the first one's write, so they must not
    // clear the damage mark if it failed.
    written.mode = Mode::ReadWrite;
    written.damages_if_refused = true;
  });
}

}  // namespace

bool is_ready(const Array& array, Mode mode) {
  return is_ready(Footprint::of(array.buffer(), array.layout().span(), mode));
}

void wait_for_queues(const Array& array, Mode mode) {
  array.device().state().check_usable();
  if (!is_ready(array, mode)) prepare_export(Access::of(array.buffer(), array.layout(), mode));
}

void initialize(const Array& fresh, const Array& src, const std::optional<Queue>& queue) {
  const DType& dtype = fresh.dtype();
  if (dtype.has_padding()) {
    const DType bytes = DType::custom("bytes", dtype.itemsize(), {{0, dtype.itemsize()}});
    assign(fresh.view(bytes), src.view(bytes), queue, true);
    if (dtype == src.dtype()) return;
  }
  assign(fresh, src, queue, true);
}

}  // namespace detail

void copy(const Array& dst, const Array& src, const std::optional<Queue>& queue) {
  detail::assign(dst, src, queue, false);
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

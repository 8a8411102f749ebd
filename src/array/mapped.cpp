#include "array/mapped.hpp"

#include <algorithm>

#include "array/route.hpp"
#include "hostcopy/hostcopy.hpp"
#include "support/fork.hpp"

namespace devferry::detail {
namespace {

/// Calls `use` with the host address of the byte `start`, mapping `nbytes` from there if need be.
void with_host_address(const Memory& memory, Location start, std::int64_t nbytes, bool writable,
                       FunctionRef<void(std::byte*)> use) {
  if (is_on_host(memory)) {
    use(start.address);
    return;
  }
  DeviceState& device = memory.device.state();
  device.with_borrowed_stream([&](BorrowedStream& borrowed) {
    use(device.context().map(borrowed.stream(), start, nbytes, writable).get());
  });
}

}  // namespace

void copy_on_host(const CopyPlan& plan, const Memory& dst, const Memory& src, Writing& writing) {
  const ByteRange written = plan.dst_span();
  const ByteRange read = plan.src_span();
  const Location to = dst.region.start + written.begin;
  const Location from = src.region.start + read.begin;
  CopyPlan relative = plan;
  relative.dst_offset -= written.begin;
  relative.src_offset -= read.begin;

  const auto run = [&](std::byte* out, const std::byte* in) {
    hostcopy::run(relative, out, in);
    writing.begin();
  };

  // Bytes that are mapped for writing may not be mapped again, even to access other elements that
  // lie between them. So only one thread maps at a time, and a source and destination in the same
  // buffer share one mapping.
  static Mutex& mapping_mutex = *new Mutex;
  std::unique_lock lock(mapping_mutex, std::defer_lock);
  if (!is_on_host(dst) || !is_on_host(src)) lock.lock();

  if (!is_on_host(dst) && to.handle != nullptr && to.handle == from.handle) {
    const Location first = to.offset < from.offset ? to : from;
    const std::int64_t end = std::max(to.offset + written.size(), from.offset + read.size());
    with_host_address(dst, first, end - first.offset, true, [&](std::byte* both) {
      run(both + (to.offset - first.offset), both + (from.offset - first.offset));
    });
    return;
  }
  with_host_address(dst, to, written.size(), true, [&](std::byte* out) {
    with_host_address(src, from, read.size(), false, [&](const std::byte* in) { run(out, in); });
  });
}

}  // namespace devferry::detail

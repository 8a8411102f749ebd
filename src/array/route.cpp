#include "array/route.hpp"

#include "array/pitched.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

// Mapping takes two round trips to the driver, and a transfer takes one. Mapping is faster once the
// copy is large enough to use several host threads, or if the rows are so short that the driver
// loops over them more slowly than the host does.
constexpr std::int64_t kMapFrom = kMiB;
constexpr std::int64_t kMapRowsBelow = kKiB;
// Below this size, the staged pieces would be too small to beat the driver's own staging.
constexpr std::int64_t kStagePageableFrom = 16 * kMiB;
constexpr std::int64_t kFewGpuTransfers = 4;

bool host_can_reach(const Memory& memory) {
  return is_on_host(memory) ||
         (memory.region.host_transferable && memory.device.state().info().shares_host_memory);
}

/// Whether the host's side of a copy has to pass through `device`'s pinned staging to go fast.
bool needs_pinning(const DeviceState& device, const Location& side, ByteRange span) {
  return side.residence == Residence::Pageable &&
         !device.context().has_pinned(side.address + span.begin, span.size());
}

bool are_peers(const CopyPlan& plan, const Memory& dst, const Memory& src) {
  const auto takes_part = [](const Region& region) {
    return region.start.residence == Residence::Device && region.kernel_accessible;
  };
  return takes_part(dst.region) && takes_part(src.region) &&
         dst.device.state().context().connect(src.device.state().context()) &&
         (plan.axes.empty() || (has_copy_kernels(dst) && has_copy_kernels(src)));
}

}  // namespace

Location location_for(const DeviceState& device, const Memory& memory) {
  if (&memory.device.state() == &device) return memory.region.start;
  return {.address = memory.region.start.address};
}

bool has_copy_kernels(const Memory& memory) {
  return memory.region.kernel_accessible && memory.device.state().context().can_compile();
}

Route choose_route(const CopyPlan& plan, const Memory& dst, const Memory& src) {
  if (is_on_host(dst) && is_on_host(src)) return Route::Host;
  const DeviceState& device = moving_device(dst, src).state();
  const bool on_devices = !is_on_host(dst) && !is_on_host(src);
  const bool one_context = !on_devices || &dst.device.state() == &src.device.state();
  const bool linear = plan.axes.empty();

  if (host_can_reach(dst) && host_can_reach(src)) {
    const bool long_rows = !on_devices && plan.axes.size() == 1 && plan.run >= kMapRowsBelow &&
                           plan.axes[0].src_stride >= plan.run && !plan.is_ordered();
    const bool small = (linear || long_rows) && plan.bytes() < kMapFrom;
    const bool within_gpu = on_devices && device.info().is_gpu;
    if (!one_context || (!small && !within_gpu)) return Route::Host;
  }
  if (!one_context) return are_peers(plan, dst, src) ? Route::Peer : Route::Staged;
  if (!on_devices && !(dst.region.host_transferable && src.region.host_transferable)) {
    return Route::Staged;
  }

  const Location to = location_for(device, dst);
  const Location from = location_for(device, src);
  if (device.info().stages_pageable && plan.bytes() >= kStagePageableFrom &&
      (needs_pinning(device, to, plan.dst_span()) ||
       needs_pinning(device, from, plan.src_span()))) {
    return Route::Staged;
  }
  if (linear) return Route::Transfer;
  const PitchedCopy pitched(plan, to, from, device.context());
  // A GPU can copy megabytes of its own memory in the time that it takes to start a transfer, so a
  // kernel beats more than a few transfers.
  const bool kernel_wins = !pitched.is_efficient() ||
                           (device.info().is_gpu && pitched.transfer_count() > kFewGpuTransfers);
  if (on_devices && kernel_wins && has_copy_kernels(dst) && has_copy_kernels(src)) {
    return Route::Kernel;
  }
  return pitched.is_efficient() ? Route::Pitched : Route::Staged;
}

}  // namespace devferry::detail

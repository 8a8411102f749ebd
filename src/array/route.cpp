#include "array/route.hpp"

#include "array/fill.hpp"
#include "array/pitched.hpp"
#include "array/relay.hpp"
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

/// Chooses between a device and the host, where the host does not copy by itself.
Route choose_over_link(const CopyPlan& plan, const Memory& dst, const Memory& src,
                       Circumstances circumstances) {
  const DeviceState& device = moving_device(dst, src).state();
  const bool is_upload = is_on_host(src);
  const Memory& on_device = is_upload ? dst : src;
  const bool is_large = device.info().stages_pageable && plan.bytes() >= kStagePageableFrom;
  if (plan.is_linear() && !is_large && on_device.region.host_transferable) return Route::Transfer;

  const bool is_pinned = pinning_for(device, plan, dst, src) != Pinning::None;
  // Another library's stream may be about to write pinned memory, so that is never read early.
  if (is_upload && !is_pinned && circumstances.can_read_source && is_fill(plan, dst)) {
    return Route::Fill;
  }
  if (!dst.region.host_transferable || !src.region.host_transferable) return Route::Staged;
  if (!plan.conversion && (is_pinned || !is_large)) {
    if (plan.axes.empty()) return Route::Transfer;
    const PitchedCopy pitched(plan, location_for(device, dst), location_for(device, src),
                              device.context());
    if (pitched.is_efficient()) return Route::Pitched;
  }
  const std::int64_t source_bytes = plan.src_span().size();
  const bool repeats_little =
      is_upload && source_bytes < plan.src_bytes() && source_bytes < kStagePageableFrom;
  // In a relay the device converts, so the host's type is the one that crosses the link.
  const bool host_has_wider_type = is_upload ? plan.narrows() : plan.widens();
  const bool relays = (repeats_little || (is_pinned && !host_has_wider_type)) &&
                      !plan.is_ordered() && has_copy_kernels(on_device) &&
                      Relay::plan(plan, dst, src, circumstances.is_queued);
  return relays ? Route::Relay : Route::Staged;
}

bool are_peers(const CopyPlan& plan, const Memory& dst, const Memory& src) {
  const auto takes_part = [](const Region& region) {
    return region.start.residence == Residence::Device && region.kernel_accessible;
  };
  return takes_part(dst.region) && takes_part(src.region) &&
         dst.device.state().context().connect(src.device.state().context()) &&
         (plan.is_linear() || (has_copy_kernels(dst) && has_copy_kernels(src)));
}

}  // namespace

Location location_for(const DeviceState& device, const Memory& memory) {
  if (&memory.device.state() == &device) return memory.region.start;
  return {.address = memory.region.start.address};
}

bool has_copy_kernels(const Memory& memory) {
  return memory.region.kernel_accessible && memory.device.state().context().can_compile();
}

Pinning pinning_for(const DeviceState& device, const CopyPlan& plan, const Memory& dst,
                    const Memory& src) {
  const Memory& host = is_on_host(src) ? src : dst;
  if (location_for(device, host).residence != Residence::Pageable) {
    return host.region.kernel_accessible ? Pinning::ForKernels : Pinning::ForTransfers;
  }
  const ByteRange span = is_on_host(src) ? plan.src_span() : plan.dst_span();
  return device.context().pinning_of(host.region.start.address + span.begin, span.size());
}

Route choose_route(const CopyPlan& plan, const Memory& dst, const Memory& src,
                   Circumstances circumstances) {
  if (is_on_host(dst) && is_on_host(src)) return Route::Host;
  const DeviceState& device = moving_device(dst, src).state();
  const bool on_devices = !is_on_host(dst) && !is_on_host(src);
  const bool one_context = !on_devices || &dst.device.state() == &src.device.state();
  const bool linear = plan.is_linear();

  if (circumstances.may_map && host_can_reach(dst) && host_can_reach(src)) {
    const bool long_rows = !on_devices && !plan.conversion && plan.axes.size() == 1 &&
                           plan.run >= kMapRowsBelow && plan.axes[0].src_stride >= plan.run &&
                           !plan.is_ordered();
    const bool small = (linear || long_rows) && plan.bytes() < kMapFrom;
    const bool within_gpu = on_devices && device.info().is_gpu;
    if (!one_context || (!small && !within_gpu)) return Route::Host;
  }
  if (!one_context) return are_peers(plan, dst, src) ? Route::Peer : Route::Staged;
  if (!on_devices) return choose_over_link(plan, dst, src, circumstances);

  if (linear) return Route::Transfer;
  const auto has_kernels = [&] { return has_copy_kernels(dst) && has_copy_kernels(src); };
  if (plan.conversion) return has_kernels() ? Route::Kernel : Route::Staged;
  const PitchedCopy pitched(plan, dst.region.start, src.region.start, device.context());
  // A GPU can copy megabytes of its own memory in the time that it takes to start a transfer, so a
  // kernel beats more than a few transfers.
  const bool kernel_wins = !pitched.is_efficient() ||
                           (device.info().is_gpu && pitched.transfer_count() > kFewGpuTransfers);
  if (kernel_wins && has_kernels()) return Route::Kernel;
  return pitched.is_efficient() ? Route::Pitched : Route::Staged;
}

}  // namespace devferry::detail

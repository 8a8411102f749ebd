#include "array/route.hpp"

#include "array/pitched.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

// Mapping takes two round trips to the driver and a transfer one, so small linear copies skip it.
constexpr std::int64_t kMapFrom = 256 * kKiB;
// Below this the pieces would be too small to beat the driver's own staging.
constexpr std::int64_t kStagePageableFrom = 16 * kMiB;

bool host_can_reach(const Memory& memory) {
  return is_on_host(memory) || memory.device.state().info().shares_host_memory;
}

}  // namespace

Location location_for(const DeviceState& device, const Memory& memory) {
  if (&memory.device.state() == &device) return memory.region.start;
  return {.address = memory.region.start.address};
}

bool has_copy_kernels(const DeviceState& device) { return device.context().can_compile(); }

Route choose_route(const CopyPlan& plan, const Memory& dst, const Memory& src) {
  if (is_on_host(dst) && is_on_host(src)) return Route::Host;
  const DeviceState& device = moving_device(dst, src).state();
  const bool on_devices = !is_on_host(dst) && !is_on_host(src);
  const bool one_context = !on_devices || &dst.device.state() == &src.device.state();
  const bool linear = plan.axes.empty();

  if (host_can_reach(dst) && host_can_reach(src)) {
    const bool small = linear && plan.run < kMapFrom;
    const bool within_gpu = on_devices && device.info().is_gpu;
    if (!one_context || (!small && !within_gpu)) return Route::Host;
  }
  if (!one_context) return Route::Staged;

  const Location to = location_for(device, dst);
  const Location from = location_for(device, src);
  const bool pageable =
      to.residence == Residence::Pageable || from.residence == Residence::Pageable;
  if (pageable && device.info().stages_pageable && plan.bytes() >= kStagePageableFrom) {
    return Route::Staged;
  }
  if (linear) return Route::Transfer;
  if (PitchedCopy(plan, to, from, device.context()).is_efficient()) return Route::Pitched;
  return on_devices && has_copy_kernels(device) ? Route::Kernel : Route::Staged;
}

}  // namespace devferry::detail

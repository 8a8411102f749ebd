#include <algorithm>
#include <string>

#include "array/assignment.hpp"
#include "array/copy_kernels.hpp"
#include "array/pitched.hpp"
#include "array/relay.hpp"
#include "array/route.hpp"
#include "array/staged.hpp"
#include "devferry/copy.hpp"
#include "hostcopy/hostcopy.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {
namespace {

std::string describe_route(Route route, const CopyPlan& plan, const Memory& dst,
                           const Memory& src) {
  if (route == Route::Host) {
    const bool mapped = !is_on_host(dst) || !is_on_host(src);
    return concat("route: host\nmethod: ", mapped ? "mapped, " : "", hostcopy::describe(plan));
  }
  if (route == Route::Staged) return "route: staged\nmethod: in pieces, through host staging";
  if (route == Route::Peer) {
    return concat("route: peer\nmethod: ",
                  plan.axes.empty() ? "one linear transfer" : "in pieces, packed on the devices");
  }
  if (route == Route::Fill) return "route: fill\nmethod: a memset or one kernel";
  if (const auto relay =
          route == Route::Relay ? Relay::plan(plan, dst, src, false) : std::nullopt) {
    return "route: relay\nmethod: " + relay->describe();
  }
  if (route == Route::Transfer) return "route: transfer\nmethod: one linear transfer";

  const DeviceState& device = moving_device(dst, src).state();
  const Location to = location_for(device, dst);
  const Location from = location_for(device, src);
  if (route == Route::Kernel) {
    return concat("route: kernel\nmethod: ", KernelCopy(plan, to, from).describe());
  }
  const std::int64_t count = PitchedCopy(plan, to, from, device.context()).transfer_count();
  return concat("route: pitched\nmethod: ", count, " rectangular transfer", count > 1 ? "s" : "");
}

std::int64_t staging_of(Route route, const CopyPlan& plan, const Memory& dst, const Memory& src) {
  if (route == Route::Peer) return peer_staging_bytes(plan);
  if (route == Route::Staged) return staging_bytes(plan, dst, src);
  const auto relay = route == Route::Relay ? Relay::plan(plan, dst, src, false) : std::nullopt;
  return relay ? relay->scratch_bytes() : 0;
}

std::string describe_axes(const CopyPlan& plan) {
  std::string text = "axes: ";
  for (const Axis& axis : plan.axes) {
    text += concat(axis.extent, " (strides ", axis.dst_stride, " <- ", axis.src_stride, ") x ");
  }
  return concat(text, plan.run, " contiguous bytes");
}

std::string describe_place(const Array& array) {
  return concat(array.device().spec(), " (", to_string(array.buffer().kind()), ")");
}

}  // namespace
}  // namespace detail

std::string explain(const Array& dst, const Array& src, Casting casting) {
  const detail::Assignment assignment(dst, src, casting);
  const detail::Memory& to = *dst.buffer().memory();
  const detail::Memory& from = *src.buffer().memory();
  std::string steps;
  std::int64_t moved = 0;
  std::int64_t staged = 0;
  if (!assignment.is_empty()) {
    assignment.for_each_plan([&](const detail::CopyPlan& plan) {
      const detail::Route route = choose_route(plan, to, from);
      steps += detail::concat(detail::describe_route(route, plan, to, from), '\n',
                              detail::describe_axes(plan), '\n');
      moved += plan.bytes();
      staged = std::max(staged, detail::staging_of(route, plan, to, from));
    });
  }
  if (moved == 0) {
    steps = "route: nothing\n";
  } else if (assignment.overlaps()) {
    steps += "overlap: the source is first copied to a temporary\n";
    staged += src.layout().nbytes();
  }
  return detail::concat(steps, "from: ", detail::describe_place(src),
                        "\nto: ", detail::describe_place(dst), "\nmoved: ", moved,
                        " bytes\nstaged: ", staged, " bytes");
}

}  // namespace devferry

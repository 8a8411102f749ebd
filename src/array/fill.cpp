#include "array/fill.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "array/copy_kernels.hpp"
#include "array/route.hpp"

namespace devferry::detail {
namespace {

bool is_dense(const CopyPlan& plan) {
  return plan.axes.size() == 1 && plan.axes[0].dst_stride == plan.run;
}

}  // namespace

bool is_fill(const CopyPlan& plan, const Memory& dst) {
  return !plan.axes.empty() && plan.run <= kMaxFillBytes &&
         std::ranges::all_of(plan.axes, [](const Axis& axis) { return axis.src_stride == 0; }) &&
         (is_dense(plan) || has_copy_kernels(dst));
}

std::optional<StoredCommands> prepare_fill(const CopyPlan& plan, const Memory& dst,
                                           const Memory& src) {
  const std::span<const std::byte> value(src.region.start.address + plan.src_offset, plan.run);
  if (is_dense(plan) && std::ranges::count(value, value[0]) == plan.run) {
    return [start = dst.region.start + plan.dst_offset, nbytes = plan.bytes(),
            byte = static_cast<std::uint8_t>(value[0])](Stream& stream, Writing&) {
      stream.fill(start, nbytes, byte);
    };
  }
  if (!has_copy_kernels(dst)) return std::nullopt;
  KernelCopy kernel = KernelCopy::filling(plan, dst.region.start, value);
  kernel.prepare(dst.device.state());
  return [kernel = std::move(kernel)](Stream& stream, Writing& writing) {
    kernel.enqueue(stream, writing);
  };
}

}  // namespace devferry::detail

#include "array/fill.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "array/route.hpp"
#include "hostcopy/hostcopy.hpp"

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

std::optional<Fill> Fill::read(const CopyPlan& plan, const Memory& dst, const Memory& src) {
  std::array<std::byte, kMaxFillBytes> bytes{};
  hostcopy::run({plan.run, 0, plan.src_offset, {}, plan.conversion}, bytes.data(),
                src.region.start.address);
  const std::span<const std::byte> value(bytes.data(), plan.run);
  Fill fill;
  if (is_dense(plan) && std::ranges::count(value, value[0]) == plan.run) {
    fill.start_ = dst.region.start + plan.dst_offset;
    fill.nbytes_ = plan.bytes();
    fill.byte_ = static_cast<std::uint8_t>(value[0]);
    return fill;
  }
  if (!has_copy_kernels(dst)) return std::nullopt;
  fill.kernel_ =
      KernelCopy::filling({plan.run, plan.dst_offset, 0, plan.axes}, dst.region.start, value);
  return fill;
}

StoredCommands Fill::prepare(DeviceState& device) const {
  if (kernel_) return KernelCopy(*kernel_).to_commands(device);
  return [start = start_, nbytes = nbytes_, byte = byte_](Stream& stream, Writing&) {
    stream.fill(start, nbytes, byte);
  };
}

}  // namespace devferry::detail

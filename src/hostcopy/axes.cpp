#include "hostcopy/axes.hpp"

#include <algorithm>
#include <cstdlib>

namespace devferry::detail::hostcopy {
namespace {

CopyPlan with_dense_side(std::int64_t run, const Axes& axes, std::int64_t Axis::* stride) {
  CopyPlan plan{run, 0, 0, axes};
  for (std::size_t i = axes.size(); i-- > 0; run *= axes[i].extent) plan.axes[i].*stride = run;
  return simplify(plan);
}

}  // namespace

std::int64_t index_count(std::span<const Axis> axes) {
  std::int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.extent;
  return count;
}

std::int64_t unit_count(const CopyPlan& plan) { return plan.bytes() / plan.unit().dst_stride; }

Offsets offsets_at(std::span<const Axis> axes, std::int64_t index) {
  Offsets offsets{0, 0};
  for (std::size_t i = axes.size(); i-- > 0;) {
    const std::int64_t step = index % axes[i].extent;
    index /= axes[i].extent;
    offsets.dst += step * axes[i].dst_stride;
    offsets.src += step * axes[i].src_stride;
  }
  return offsets;
}

std::vector<Offsets> list_offsets(std::span<const Axis> axes) {
  const std::vector<std::int64_t> dst = list_offsets(axes, &Axis::dst_stride);
  const std::vector<std::int64_t> src = list_offsets(axes, &Axis::src_stride);
  std::vector<Offsets> offsets(dst.size());
  for (std::size_t i = 0; i < offsets.size(); ++i) offsets[i] = {dst[i], src[i]};
  return offsets;
}

std::vector<std::int64_t> list_offsets(std::span<const Axis> axes, std::int64_t Axis::* stride,
                                       std::int64_t start) {
  std::vector<std::int64_t> offsets(static_cast<std::size_t>(index_count(axes)));
  offsets.front() = start;
  std::size_t listed = 1;
  for (std::size_t i = axes.size(); i-- > 0;) {
    const std::size_t inner = listed;
    const Axis axis = axes[i];
    for (std::int64_t step = 1; step < axis.extent; ++step) {
      for (std::size_t j = 0; j < inner; ++j)
        offsets[listed++] = offsets[j] + (step * axis.*stride);
    }
  }
  return offsets;
}

SmallVector<std::size_t, 6> source_order(std::span<const Axis> axes) {
  SmallVector<std::size_t, 6> order;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (axes[i].src_stride != 0 && axes[i].extent > 1) order.push_back(i);
  }
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::abs(axes[i].src_stride); });
  return order;
}

Stretch source_stretch(const CopyPlan& plan) {
  Stretch stretch{{}, plan.src_run()};
  for (const std::size_t i : source_order(plan.axes)) {
    const std::int64_t stride = std::abs(plan.axes[i].src_stride);
    if (stride >= stretch.bytes + kLineBytes) break;
    stretch.axes.push_back(i);
    stretch.bytes += (plan.axes[i].extent - 1) * stride;
  }
  return stretch;
}

Rows split_rows(const CopyPlan& plan) {
  const std::span<const Axis> axes = plan.axes;
  std::size_t across = axes.size();
  std::int64_t row_bytes = plan.run;
  for (; across > 0 && axes[across - 1].dst_stride == row_bytes; --across) {
    row_bytes *= axes[across - 1].extent;
  }
  return {axes.first(across), axes.subspan(across), row_bytes};
}

CopyPlan into_stage(const CopyPlan& plan) {
  return with_dense_side(plan.src_run(), plan.axes, &Axis::dst_stride);
}

CopyPlan out_of_stage(const CopyPlan& plan) {
  return with_dense_side(plan.run, plan.axes, &Axis::src_stride);
}

}  // namespace devferry::detail::hostcopy

#include "hostcopy/axes.hpp"

#include <algorithm>
#include <cstdlib>

namespace devferry::detail::hostcopy {

std::int64_t index_count(std::span<const Axis> axes) {
  std::int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.extent;
  return count;
}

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
    if (axes[i].src_stride != 0) order.push_back(i);
  }
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::abs(axes[i].src_stride); });
  return order;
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

}  // namespace devferry::detail::hostcopy

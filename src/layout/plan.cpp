#include "layout/plan.hpp"

#include <algorithm>
#include <span>

namespace devferry::detail {
namespace {

ByteRange span_of(ByteRange first_run, const Axes& axes, std::int64_t Axis::* stride) {
  ByteRange span = first_run;
  for (const Axis& axis : axes) {
    const std::int64_t reach = (axis.extent - 1) * (axis.*stride);
    (reach < 0 ? span.begin : span.end) += reach;
  }
  return span;
}

/// Whether one step of `outer` equals the full length of `inner` in both the source and the
/// destination, so that the two axes can be merged.
bool continues(const Axis& outer, const Axis& inner) {
  return outer.dst_stride - inner.dst_stride == (inner.extent - 1) * inner.dst_stride &&
         outer.src_stride - inner.src_stride == (inner.extent - 1) * inner.src_stride;
}

/// Inserts `axis`, keeping `axes` in descending order of destination stride. Axes with equal
/// strides stay in insertion order.
void insert_sorted(Axes& axes, const Axis& axis) {
  axes.push_back(axis);
  for (std::size_t i = axes.size() - 1; i > 0 && axes[i - 1].dst_stride < axis.dst_stride; --i) {
    std::swap(axes[i - 1], axes[i]);
  }
}

void visit_indices(std::span<const Axis> axes, std::int64_t dst, std::int64_t src,
                   FunctionRef<void(std::int64_t, std::int64_t)> visit) {
  if (axes.empty()) {
    visit(dst, src);
    return;
  }
  const Axis& axis = axes.front();
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    visit_indices(axes.subspan(1), dst + (i * axis.dst_stride), src + (i * axis.src_stride), visit);
  }
}

}  // namespace

std::int64_t CopyPlan::bytes() const {
  std::int64_t total = run;
  for (const Axis& axis : axes) total *= axis.extent;
  return total;
}

std::int64_t CopyPlan::src_bytes() const {
  return conversion ? bytes() / conversion->dst.size * conversion->src.size : bytes();
}

ByteRange CopyPlan::dst_span() const {
  return span_of({dst_offset, dst_offset + run}, axes, &Axis::dst_stride);
}

ByteRange CopyPlan::src_span() const {
  return span_of({src_offset, src_offset + src_run()}, axes, &Axis::src_stride);
}

bool CopyPlan::is_ordered() const {
  std::int64_t inner_span = run;
  for (std::size_t i = axes.size(); i-- > 0;) {
    if (axes[i].dst_stride < inner_span) return true;
    inner_span += (axes[i].extent - 1) * axes[i].dst_stride;
  }
  return false;
}

CopyPlan simplify(const CopyPlan& plan) {
  CopyPlan simple{plan.run, plan.dst_offset, plan.src_offset, {}, plan.conversion};
  if (plan.run == 0) return simple;

  Axes& axes = simple.axes;
  for (Axis axis : plan.axes) {
    if (axis.extent == 0) {
      simple = {};
      return simple;  // Every path returns this object, so that it is built in place.
    }
    if (axis.extent == 1) continue;
    if (axis.dst_stride <= 0) {
      // Start from the axis's last element. If the stride is zero, that element overwrites all the
      // others, so it is the only one to copy.
      simple.dst_offset += (axis.extent - 1) * axis.dst_stride;
      simple.src_offset += (axis.extent - 1) * axis.src_stride;
      if (axis.dst_stride == 0) continue;
      axis = {axis.extent, -axis.dst_stride, -axis.src_stride};
    }
    insert_sorted(axes, axis);
  }

  for (std::size_t i = axes.size(); i-- > 1;) {
    if (!continues(axes[i - 1], axes[i])) continue;
    axes[i].extent *= axes[i - 1].extent;
    axes.erase(&axes[i - 1]);
  }
  if (!axes.empty() && continues(axes.back(), simple.run_as_axis())) {
    simple.run *= axes.back().extent;
    axes.pop_back();
  }
  return simple;
}

CopyPlan plan_copy(const Layout& dst, const Layout& src,
                   const std::optional<Conversion>& conversion) {
  if (dst.nbytes() == 0) return {};
  CopyPlan plan{dst.itemsize(), dst.offset(), src.offset(), {}, conversion};
  for (std::size_t i = 0; i < dst.rank(); ++i) {
    plan.axes.push_back({dst.shape()[i], dst.strides()[i], src.strides()[i]});
  }
  return simplify(plan);
}

void for_each_piece(const CopyPlan& plan, std::int64_t max_bytes,
                    FunctionRef<void(const CopyPlan&)> visit) {
  const Axis unit = plan.unit();
  const std::int64_t max_units =
      std::max<std::int64_t>(max_bytes / std::max(unit.dst_stride, unit.src_stride), 1);
  if (plan.bytes() <= max_units * unit.dst_stride) {
    if (plan.run > 0) visit(plan);
    return;
  }
  // Treat the run as an innermost axis, so that it can be split like any other axis.
  Axes outer = plan.axes;
  outer.push_back(plan.run_as_axis());
  Axes whole;
  std::int64_t whole_units = 1;
  while (outer.back().extent <= max_units / whole_units) {
    whole_units *= outer.back().extent;
    whole.push_back(outer.back());
    outer.pop_back();
  }
  const Axis cut = outer.back();
  outer.pop_back();

  const std::int64_t step = max_units / whole_units;
  for_each_index(outer, [&](std::int64_t dst, std::int64_t src) {
    for (std::int64_t first = 0; first < cut.extent; first += step) {
      const Axis part{std::min(step, cut.extent - first), cut.dst_stride, cut.src_stride};
      CopyPlan piece{whole.empty() ? part.extent * unit.dst_stride : plan.run,
                     plan.dst_offset + dst + (first * cut.dst_stride),
                     plan.src_offset + src + (first * cut.src_stride),
                     {},
                     plan.conversion};
      if (!whole.empty()) piece.axes.push_back(part);
      for (std::size_t i = whole.size(); i > 1; --i) piece.axes.push_back(whole[i - 1]);
      visit(simplify(piece));
    }
  });
}

void for_each_index(const Axes& axes, FunctionRef<void(std::int64_t, std::int64_t)> visit) {
  visit_indices(axes, 0, 0, visit);
}

}  // namespace devferry::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "hostcopy/simd/kernels.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

std::int64_t index_count(std::span<const Axis> axes);

/// The elements that a plan converts, or else the bytes that it copies.
std::int64_t unit_count(const CopyPlan& plan);

/// The offsets of the `index`-th step of the loops.
Offsets offsets_at(std::span<const Axis> axes, std::int64_t index);

/// The offsets of every step of the loops, in order.
std::vector<Offsets> list_offsets(std::span<const Axis> axes);

/// The same offsets for one side only, with `start` added. `stride` is `&Axis::dst_stride` or
/// `&Axis::src_stride`.
std::vector<std::int64_t> list_offsets(std::span<const Axis> axes, std::int64_t Axis::* stride,
                                       std::int64_t start = 0);

/// The indices of the axes that move through the source, sorted by the magnitude of their stride,
/// smallest first.
SmallVector<std::size_t, 6> source_order(std::span<const Axis> axes);

/// The innermost axes of the source that read on without skipping a cache line.
struct Stretch {
  SmallVector<std::size_t, 6> axes;  ///< Indices, innermost first.
  std::int64_t bytes;
};

Stretch source_stretch(const CopyPlan& plan);

/// A plan's axes, divided into those that write one contiguous row and those that step over rows.
struct Rows {
  std::span<const Axis> across;
  std::span<const Axis> within;
  std::int64_t row_bytes = 0;
};

Rows split_rows(const CopyPlan& plan);

/// The two halves of a copy through a stage: a buffer that holds the runs in loop order, without
/// gaps. Neither converts, so the first fills the stage with the source's type, and the second
/// expects the destination's. Their offsets are zero.
CopyPlan into_stage(const CopyPlan& plan);
CopyPlan out_of_stage(const CopyPlan& plan);

}  // namespace devferry::detail::hostcopy

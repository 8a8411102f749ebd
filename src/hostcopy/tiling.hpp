#pragma once

#include <cstdint>
#include <vector>

#include "layout/plan.hpp"

// A plan is cut into blocks, and each block into tiles. A tile is what gets rearranged at one time,
// in the first-level cache. A block is what gets prefetched at one time.

namespace devferry::detail::hostcopy {

/// The steps that a tile or a block covers along each axis of a plan.
using Extents = SmallVector<std::int64_t, 6>;

/// A tile of at least about `tile_bytes`, shaped to access whole cache lines of both the source and
/// the destination, and to write rows of at least `row_bytes`. A contiguous stretch of it may
/// consist of several short axes.
Extents tile_extents(const CopyPlan& plan, std::int64_t tile_bytes, std::int64_t row_bytes);

/// A few tiles that lie side by side in the source, of at most about `block_bytes` together.
Extents block_extents(const CopyPlan& plan, const Extents& tile, std::int64_t block_bytes);

/// How one axis is cut into parts.
struct Cut {
  std::int64_t count;
  std::int64_t extent;       ///< The steps that each part covers, except for the last.
  std::int64_t last_extent;  ///< Between half and one and a half times `extent`.
};

using Cuts = SmallVector<Cut, 6>;

Cuts cut(const CopyPlan& plan, const Extents& extents);

/// The parts of a plan that have the same extents.
struct Shape {
  CopyPlan plan;  ///< It has offsets of zero and every axis of the whole, even with an extent of 1.
  std::int64_t count;
};

/// The shapes of a plan's parts. Each cut whose last extent differs has one bit of the index,
/// starting from the outermost axis, which is set for the parts that are last along that axis.
std::vector<Shape> list_shapes(const CopyPlan& plan, const Cuts& cuts);

/// One offset for each cache line that `block` reads, relative to its first run, in the best order
/// for prefetching.
std::vector<std::int64_t> source_lines(const CopyPlan& block);

}  // namespace devferry::detail::hostcopy

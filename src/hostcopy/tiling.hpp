#pragma once

#include <cstdint>
#include <vector>

#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// A plan cut into tiles of one shape, so that a kernel's preparation for one tile applies to all.
struct Tiling {
  CopyPlan tile;                    ///< The plan of the first tile.
  Axes grid;                        ///< Steps from tile to tile, in destination order.
  std::vector<CopyPlan> leftovers;  ///< The edges that whole tiles do not cover.
};

/// Cuts a plan into tiles of at most about `tile_bytes`, shaped to access long contiguous stretches
/// of both the source and the destination. A stretch may consist of several short axes.
Tiling cut_into_tiles(const CopyPlan& plan, std::int64_t tile_bytes);

/// One offset for each cache line that `tile` reads, relative to its first run, in the best order
/// for prefetching.
std::vector<std::int64_t> source_lines(const CopyPlan& tile);

}  // namespace devferry::detail::hostcopy

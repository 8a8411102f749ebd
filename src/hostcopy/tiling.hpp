#pragma once

#include <cstdint>
#include <vector>

#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// A plan cut into tiles of one shape, so that whatever a kernel works out for one serves for all.
struct Tiling {
  CopyPlan tile;                    ///< The first one.
  Axes grid;                        ///< Steps from tile to tile, in destination order.
  std::vector<CopyPlan> leftovers;  ///< The edges that whole tiles do not cover.
};

/// Picks tiles of roughly `tile_bytes` at most that touch long stretches of memory on both sides.
/// A stretch may be made of several short axes.
Tiling cut_into_tiles(const CopyPlan& plan, std::int64_t tile_bytes);

/// An offset in each cache line that `tile` reads, counted from its first run, in the best order to
/// fetch them.
std::vector<std::int64_t> source_lines(const CopyPlan& tile);

}  // namespace devferry::detail::hostcopy

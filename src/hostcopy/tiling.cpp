#include "hostcopy/tiling.hpp"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// The target length of a tile's destination rows. They can be short, because consecutive tiles
/// continue each other's rows. Short rows keep down the number of source rows, which compete for
/// the same cache sets.
constexpr std::int64_t kDstStretch = 256;

/// The target length of a tile's contiguous source reads. Each read from a new address opens a DRAM
/// page. Beyond this length that cost is negligible, and a larger tile only takes up more cache.
constexpr std::int64_t kSrcStretch = 2048;

/// The traffic, in bytes read plus bytes written, that hides the cost of starting a tile. If the
/// lengths above do not require more, a tile this small stays in the first-level cache, and its
/// traffic overlaps that of its neighbours.
constexpr std::int64_t kMinTileTraffic = 4096;

/// Rows up to this length are kept whole rather than cut unevenly. Longer rows would leave too
/// little of the tile's budget for the source side.
constexpr std::int64_t kMaxUncutRow = 1024;

/// Shorter reads waste so much of their first and last cache lines that it is better to enlarge the
/// tile.
constexpr std::int64_t kMinSrcStretch = 256;

/// The factor by which a tile may exceed its budget in order to reach `kMinSrcStretch`.
constexpr std::int64_t kMaxBudgetFactor = 4;

using Extents = SmallVector<std::int64_t, 6>;

/// How many steps of `axis` a tile should cover. Rounds `wanted` up to whole vectors, and takes the
/// whole axis rather than leave a thin edge.
std::int64_t steps_to_take(const Axis& axis, std::int64_t wanted) {
  if (wanted > kLaneBytes) wanted = round_up(wanted, kLaneBytes);
  return axis.extent <= wanted + (wanted / 2) ? axis.extent : wanted;
}

std::int64_t tile_size(const CopyPlan& plan, const Extents& extents) {
  std::int64_t bytes = plan.run;
  for (const std::int64_t extent : extents) bytes *= extent;
  return bytes;
}

/// The smallest worthwhile tile. If the source skips items, more bytes are read than written, so
/// the tile can be smaller.
std::int64_t min_tile_bytes(const CopyPlan& plan) {
  constexpr std::int64_t kMaxReadsPerWrite = 3;  // Beyond this, tiles get too short to stream.
  const auto order = source_order(plan.axes);
  const std::int64_t step = order.empty() ? 0 : std::abs(plan.axes[order.front()].src_stride);
  return kMinTileTraffic / (1 + std::clamp<std::int64_t>(step / plan.run, 1, kMaxReadsPerWrite));
}

/// Widens the innermost axes of the destination until the tile holds `bytes`.
void grow_along_destination(const CopyPlan& plan, Extents& extents, std::int64_t bytes) {
  for (std::size_t i = extents.size(); i-- > 0;) {
    const std::int64_t size = tile_size(plan, extents);
    if (size >= bytes) return;
    extents[i] = steps_to_take(plan.axes[i], ceil_div(bytes, size / extents[i]));
  }
}

/// Extends the tile to cover short rows whole. Cutting a row leaves an edge with partial lines that
/// cannot be streamed, and in a short row those would be a large share of it.
void complete_short_rows(const CopyPlan& plan, Extents& extents) {
  std::int64_t row_bytes = plan.run;
  for (std::size_t i = extents.size(); i-- > 0;) {
    if (extents[i] == 1) return;
    const std::int64_t extent = plan.axes[i].extent;
    row_bytes *= extent;
    if (row_bytes <= kMaxUncutRow && extent % extents[i] != 0) extents[i] = extent;
  }
}

/// Whether a step along `axis` continues a contiguous read of `reach` bytes without skipping a
/// cache line.
bool extends_stretch(const Axis& axis, std::int64_t reach) {
  return std::abs(axis.src_stride) < reach + kLineBytes;
}

/// Widens the innermost axes of the source, within a budget for the tile.
void grow_along_source(const CopyPlan& plan, Extents& extents, std::int64_t budget) {
  std::int64_t reach = plan.run;
  for (const std::size_t i : source_order(plan.axes)) {
    const Axis& axis = plan.axes[i];
    if (reach >= kSrcStretch || !extends_stretch(axis, reach)) return;
    const std::int64_t stride = std::abs(axis.src_stride);
    const std::int64_t affordable = budget / (tile_size(plan, extents) / extents[i]);
    const std::int64_t least =
        std::min(ceil_div(kMinSrcStretch, stride), kMaxBudgetFactor * affordable);
    const std::int64_t wanted = std::clamp(affordable, least, ceil_div(kSrcStretch, stride));
    if (wanted > extents[i]) extents[i] = steps_to_take(axis, wanted);
    if (extents[i] < axis.extent) return;
    reach += (axis.extent - 1) * stride;
  }
}

}  // namespace

Tiling cut_into_tiles(const CopyPlan& plan, std::int64_t tile_bytes) {
  Extents extents(plan.axes.size(), 1);
  grow_along_destination(plan, extents, kDstStretch);
  complete_short_rows(plan, extents);
  grow_along_source(plan, extents, tile_bytes);
  grow_along_destination(plan, extents, std::min(min_tile_bytes(plan), tile_bytes));

  Tiling tiling{{plan.run, plan.dst_offset, plan.src_offset}, {}, {}};
  CopyPlan covered = plan;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    const Axis& axis = plan.axes[i];
    const std::int64_t extent = extents[i];
    const std::int64_t tiles = axis.extent / extent;
    if (extent > 1) tiling.tile.axes.push_back({extent, axis.dst_stride, axis.src_stride});
    if (tiles > 1) {
      tiling.grid.push_back({tiles, extent * axis.dst_stride, extent * axis.src_stride});
    }
    if (const std::int64_t whole = tiles * extent; whole < axis.extent) {
      CopyPlan edge = covered;
      edge.axes[i].extent -= whole;
      edge.dst_offset += whole * axis.dst_stride;
      edge.src_offset += whole * axis.src_stride;
      tiling.leftovers.push_back(simplify(edge));
      covered.axes[i].extent = whole;
    }
  }
  return tiling;
}

std::vector<std::int64_t> source_lines(const CopyPlan& tile) {
  std::int64_t start = 0;
  std::int64_t reach = tile.run;
  Axes loops;
  for (const std::size_t i : source_order(tile.axes)) {
    const Axis& axis = tile.axes[i];
    if (extends_stretch(axis, reach)) {
      start += std::min<std::int64_t>(0, (axis.extent - 1) * axis.src_stride);
      reach += (axis.extent - 1) * std::abs(axis.src_stride);
    } else {
      loops.push_back(axis);
    }
  }
  std::ranges::reverse(loops);

  std::vector<std::int64_t> lines;
  const std::vector<std::int64_t> starts = list_offsets(loops, &Axis::src_stride, start);
  for (std::span rest(starts); !rest.empty();) {
    const std::span together = rest.first(std::min(std::ssize(rest), kReadStreams));
    const auto add_line_of_each = [&](std::int64_t at) {
      for (const std::int64_t first : together) lines.push_back(first + at);
    };
    for (std::int64_t at = 0; at < reach; at += kLineBytes) add_line_of_each(at);
    // A read that starts inside a line may extend into one extra line. That is rare for a short
    // read.
    if (reach >= kLineBytes) add_line_of_each(reach - 1);
    rest = rest.subspan(together.size());
  }
  return lines;
}

}  // namespace devferry::detail::hostcopy

#include "hostcopy/tiling.hpp"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdlib>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Rows up to this length are kept whole, because short rows that follow each other in the
/// destination then form one long row.
constexpr std::int64_t kMaxUncutRow = 512;

/// The target length of a block's contiguous source reads. Prefetching this much of one row before
/// the next spreads the requests over several cache sets, even if the pitch is a power of two.
constexpr std::int64_t kBlockStretch = 1024;

/// Addresses this far apart share a set of the first-level cache.
constexpr std::int64_t kCacheWayBytes = 4096;

/// Source rows that share a cache set evict each other, so a line that two tiles share is fetched
/// twice. Wider tiles share fewer.
constexpr std::int64_t kCollidingStretch = 256;

/// A block of this size hides the cost of finding the next one.
constexpr std::int64_t kMinBlockBytes = 16 * kKiB;

/// Takes the whole axis rather than leave a thin edge.
std::int64_t whole_if_near(const Axis& axis, std::int64_t steps) {
  return axis.extent <= steps + (steps / 2) ? axis.extent : steps;
}

/// How many steps along `axis` a tile should cover, if it needs `least` and each step adds `runs`
/// runs to a stretch. It takes a few more if they fill the last vector better.
std::int64_t steps_to_take(const CopyPlan& plan, const Axis& axis, std::int64_t runs,
                           std::int64_t least) {
  const auto slot = std::int64_t(std::bit_ceil(static_cast<std::uint64_t>(plan.src_run())));
  const std::int64_t per_vector = slot <= kLaneBytes ? kLineBytes / slot : 1;
  for (std::int64_t steps = least; steps <= 2 * least; ++steps) {
    const std::int64_t spare = round_up(steps * runs, per_vector) - (steps * runs);
    if (spare <= steps * runs / 8 && spare < runs) return whole_if_near(axis, steps);
  }
  return whole_if_near(axis, least);
}

std::int64_t run_count(const Extents& extents) {
  std::int64_t count = 1;
  for (const std::int64_t extent : extents) count *= extent;
  return count;
}

/// Widens the innermost axes of the destination until they hold `bytes` of it.
void grow_along_destination(const CopyPlan& plan, Extents& extents, std::int64_t bytes) {
  std::int64_t runs = 1;
  for (std::size_t i = extents.size(); i-- > 0; runs *= extents[i]) {
    if (runs * plan.run >= bytes) return;
    const std::int64_t least = ceil_div(bytes, runs * plan.run);
    extents[i] = std::max(extents[i], steps_to_take(plan, plan.axes[i], runs, least));
    if (extents[i] < plan.axes[i].extent) return;
  }
}

void complete_short_rows(const CopyPlan& plan, Extents& extents) {
  std::int64_t row_bytes = plan.run;
  for (std::size_t i = extents.size(); i-- > 0;) {
    if (extents[i] == 1) return;
    row_bytes *= plan.axes[i].extent;
    if (row_bytes <= kMaxUncutRow) extents[i] = plan.axes[i].extent;
  }
}

/// Widens the innermost axes of the source until the tile reads `bytes` at a stretch.
void grow_along_source(const CopyPlan& plan, Extents& extents, std::int64_t bytes) {
  // Axes that overlap in the source add fewer bytes than runs, so it is the runs that count.
  std::int64_t runs = 1;
  for (const std::size_t i : source_stretch(plan).axes) {
    const Axis& axis = plan.axes[i];
    const std::int64_t step = std::max(std::abs(axis.src_stride), runs * plan.src_run());
    if (step >= bytes) return;
    extents[i] = std::max(extents[i], steps_to_take(plan, axis, runs, ceil_div(bytes, step)));
    if (extents[i] < axis.extent) return;
    runs *= axis.extent;
  }
}

bool rows_collide(const CopyPlan& plan, const Extents& extents) {
  constexpr std::int64_t kWays = 8;
  std::int64_t rows_in_a_set = 1;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    const std::int64_t stride = plan.axes[i].src_stride;
    if (stride != 0 && stride % kCacheWayBytes == 0) rows_in_a_set *= extents[i];
  }
  return rows_in_a_set > kWays;
}

/// The bytes that are read for each run, including those that the source skips, or the mean of
/// those read and written if that is more.
std::int64_t traffic_per_run(const CopyPlan& plan) {
  constexpr std::int64_t kMaxReadsPerRun = 4;  // Beyond this, tiles get too short to stream.
  const auto order = source_order(plan.axes);
  const std::int64_t step = order.empty() ? 0 : std::abs(plan.axes[order.front()].src_stride);
  const std::int64_t read = std::clamp(step, plan.src_run(), kMaxReadsPerRun * plan.src_run());
  return std::max(read, (read + plan.run) / 2);
}

}  // namespace

Extents tile_extents(const CopyPlan& plan, std::int64_t tile_bytes, std::int64_t row_bytes) {
  Extents extents(plan.axes.size(), 1);
  // A tile is rearranged before it is converted, so its rows must also fill a vector before that.
  row_bytes = std::max(row_bytes, kLineBytes * plan.run / plan.src_run());
  grow_along_destination(plan, extents, row_bytes);
  complete_short_rows(plan, extents);
  grow_along_source(plan, extents, rows_collide(plan, extents) ? kCollidingStretch : kLineBytes);

  // Starting a tile has a cost, so a small one is doubled, along the source while that works.
  const std::int64_t runs = tile_bytes / traffic_per_run(plan);
  const auto too_small = [&] { return 4 * run_count(extents) < 3 * runs; };
  for (std::int64_t bytes = 2 * kLineBytes; too_small() && bytes <= 2 * tile_bytes; bytes *= 2) {
    grow_along_source(plan, extents, bytes);
  }
  for (std::int64_t bytes = row_bytes; too_small() && bytes <= 2 * runs * plan.run; bytes *= 2) {
    grow_along_destination(plan, extents, bytes);
  }
  return extents;
}

Extents block_extents(const CopyPlan& plan, const Extents& tile, std::int64_t block_bytes) {
  Extents extents = tile;
  for (const std::size_t i : source_stretch(plan).axes) {
    const Axis& axis = plan.axes[i];
    const std::int64_t bytes = run_count(extents) * traffic_per_run(plan);
    const std::int64_t wanted = std::max(
        ceil_div(kBlockStretch, tile[i] * std::abs(axis.src_stride)), kMinBlockBytes / bytes);
    const std::int64_t tiles = std::min(wanted, block_bytes / bytes);
    if (tiles > 1) extents[i] = whole_if_near(axis, tiles * tile[i]);
    if (extents[i] < axis.extent) break;
  }
  return extents;
}

Cuts cut(const CopyPlan& plan, const Extents& extents) {
  Cuts cuts;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    const std::int64_t whole = plan.axes[i].extent;
    const std::int64_t extent = whole_if_near(plan.axes[i], extents[i]);
    const std::int64_t count = (whole + ((extent - 1) / 2)) / extent;
    cuts.push_back({count, extent, whole - ((count - 1) * extent)});
  }
  return cuts;
}

std::vector<Shape> list_shapes(const CopyPlan& plan, const Cuts& cuts) {
  std::vector<Shape> shapes(1, {{plan.run, 0, 0, plan.axes, plan.conversion}, 1});
  for (std::size_t i = 0; i < cuts.size(); ++i) {
    const bool uneven = cuts[i].last_extent != cuts[i].extent;
    for (std::size_t index = 0, known = shapes.size(); index < known; ++index) {
      if (uneven) {
        Shape last = shapes[index];
        last.plan.axes[i].extent = cuts[i].last_extent;
        shapes.push_back(last);
      }
      shapes[index].plan.axes[i].extent = cuts[i].extent;
      shapes[index].count *= uneven ? cuts[i].count - 1 : cuts[i].count;
    }
  }
  return shapes;
}

std::vector<std::int64_t> source_lines(const CopyPlan& block) {
  const Stretch stretch = source_stretch(block);
  std::int64_t start = 0;
  Axes loops;
  for (const std::size_t i : source_order(block.axes)) {
    const Axis& axis = block.axes[i];
    if (std::ranges::find(stretch.axes, i) == stretch.axes.end()) {
      loops.push_back(axis);
    } else if (axis.src_stride < 0) {
      start += (axis.extent - 1) * axis.src_stride;
    }
  }
  std::ranges::reverse(loops);

  const std::vector<std::int64_t> starts = list_offsets(loops, &Axis::src_stride, start);
  std::vector<std::int64_t> lines;
  lines.reserve(starts.size() * static_cast<std::size_t>((stretch.bytes / kLineBytes) + 2));
  for (const std::int64_t first : starts) {
    for (std::int64_t at = 0; at < stretch.bytes; at += kLineBytes) lines.push_back(first + at);
    // A read that starts inside a line may extend into one more. That is rare for a short read.
    if (stretch.bytes >= kLineBytes / 2) lines.push_back(first + stretch.bytes - 1);
  }
  return lines;
}

}  // namespace devferry::detail::hostcopy

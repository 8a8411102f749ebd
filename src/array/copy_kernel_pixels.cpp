#include "array/copy_kernel_pixels.hpp"

#include <algorithm>
#include <cstdlib>

#include "array/copy_kernel_realigning.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

using Method = CopyKernelForm::Method;

constexpr std::int64_t kMaxPlanes = 4;
// With more loads for one word, a gather of only the wanted items is no slower.
constexpr std::int64_t kMaxLoads = 5;
// The ends of the source are copied byte by byte. If a smaller source is broadcast, that is much of
// the copy.
constexpr std::int64_t kMinSourceSpan = 4 * kKiB;
// If the tiles would be this many times as large as the data, too many threads are idle.
constexpr std::int64_t kMaxTileWaste = 3;

/// A plan as contiguous destination rows of pixels.
struct PixelRows {
  PixelMap pixel = {};
  /// From the first run of a source pixel to its lowest byte. It is not positive.
  std::int64_t src_start = 0;
  std::int64_t plane_stride = 0;  ///< Between the source's planes, if it has several.
  Axis row = {};
  Axes others = {};  ///< Innermost first.

  std::int64_t row_bytes() const { return row.extent * pixel.size; }
};

/// Makes `axis` part of the pixel, if the pixel stays small on both sides or becomes a few planes.
bool absorb(PixelRows& rows, const Axis& axis) {
  PixelMap& pixel = rows.pixel;
  if (axis.dst_stride != pixel.size || pixel.size * axis.extent > PixelMap::kMaxSize ||
      pixel.src_planes > 1) {
    return false;
  }
  const std::int64_t reach = (axis.extent - 1) * axis.src_stride;
  const bool near = std::ranges::max(pixel.order) + std::abs(reach) < PixelMap::kMaxSize;
  if (!near && axis.extent > kMaxPlanes) return false;

  const std::int64_t step = near ? axis.src_stride : 0;
  const std::int64_t start = near ? std::min<std::int64_t>(reach, 0) : 0;
  for (std::int64_t i = pixel.size * axis.extent; i-- > 0;) {
    pixel.order[i] = pixel.order[i % pixel.size] + (i / pixel.size * step) - start;
  }
  pixel.size *= axis.extent;
  rows.src_start += start;
  if (!near) {
    pixel.src_planes = axis.extent;
    rows.plane_stride = axis.src_stride;
  }
  return true;
}

std::optional<PixelRows> find_rows(const CopyPlan& plan, std::int64_t positions) {
  Axes axes = plan.axes;
  PixelRows rows;
  rows.pixel.size = plan.run;
  if (plan.run > PixelMap::kMaxSize) {
    rows.pixel.size = widest_word(positions | plan.run | stride_bits(axes));
    axes.push_back({plan.run / rows.pixel.size, rows.pixel.size, rows.pixel.size});
  }
  for (std::int64_t i = 0; i < rows.pixel.size; ++i) rows.pixel.order[i] = i;
  while (!axes.empty() && absorb(rows, axes.back())) axes.pop_back();
  if (axes.empty() || axes.back().dst_stride != rows.pixel.size) return std::nullopt;

  rows.row = axes.back();
  axes.pop_back();
  std::ranges::reverse(axes);
  rows.others = axes;
  if (rows.row_bytes() < kLongRow) return std::nullopt;
  return rows;
}

/// The axis in `axes` that takes the smallest steps through the source, or null if none moves.
Axis* closest_in_source(Axes& axes) {
  Axis* closest = nullptr;
  for (Axis& axis : axes) {
    if (axis.src_stride == 0) continue;
    if (closest == nullptr || std::abs(axis.src_stride) < std::abs(closest->src_stride)) {
      closest = &axis;
    }
  }
  return closest;
}

std::optional<CopyKernelChoice> choose_rows(PixelRows rows, CopyKernelChoice choice) {
  PixelMap& pixel = choice.form.pixel;
  choice.form.method = Method::RealignedRows;
  pixel.stride = rows.row.src_stride;
  if (std::abs(pixel.stride) > kMaxLoads * kRealignedWord ||
      row_window(choice.form).loads > (pixel.src_planes > 1 ? 2 : kMaxLoads)) {
    return std::nullopt;
  }

  choice.src_step = rows.plane_stride;
  if (Axis* channel = closest_in_source(rows.others);
      channel != nullptr && std::abs(channel->src_stride) < std::abs(pixel.stride)) {
    if (channel->extent > kMaxPlanes || pixel.src_planes > 1) return std::nullopt;
    pixel.dst_planes = channel->extent;
    choice.dst_step = channel->dst_stride;
    choice.src_step = channel->src_stride;
    rows.others.erase(channel);
  }
  choice.rest.push_back({words_in_row(choice.form, choice.row_bytes)});
  for (const Axis& axis : rows.others) choice.rest.push_back(axis);
  return choice;
}

std::optional<CopyKernelChoice> choose_tiles(PixelRows rows, CopyKernelChoice choice) {
  Axis* column = closest_in_source(rows.others);
  if (column == nullptr || rows.pixel.src_planes > 1) return std::nullopt;
  if (std::abs(column->src_stride) > PixelMap::kMaxSize) return std::nullopt;

  choice.form.method = Method::RealignedTiles;
  choice.form.pixel.stride = column->src_stride;
  choice.source_row_pixels = column->extent;
  choice.dst_step = column->dst_stride;
  choice.src_step = rows.row.src_stride;
  const RealignedTile tile = realigned_tile(choice.form);
  // The last word of a row belongs to the tile in which it ends, which may lie past the row.
  const std::int64_t reach = choice.row_bytes + kRealignedWord - choice.form.item;
  choice.rest.push_back({ceil_div(reach, tile.step_x() * rows.pixel.size)});
  choice.rest.push_back({ceil_div(column->extent, tile.step_y())});
  if (index_count(choice.rest) * tile.step_x() * tile.step_y() >
      kMaxTileWaste * rows.row.extent * column->extent) {
    return std::nullopt;
  }
  rows.others.erase(column);
  for (const Axis& axis : rows.others) choice.rest.push_back(axis);
  return choice;
}

}  // namespace

std::optional<CopyKernelChoice> choose_realigning(const CopyPlan& plan, Location dst,
                                                  Location src) {
  const std::optional<PixelRows> rows = find_rows(plan, position_bits(dst) | position_bits(src));
  if (!rows || plan.src_span().size() < kMinSourceSpan) return std::nullopt;
  const std::int64_t item =
      widest_word(position_bits(dst) | position_bits(src + rows->src_start) | rows->pixel.size |
                  rows->row.src_stride | rows->plane_stride | stride_bits(rows->others));
  const CopyKernelChoice start = {
      .form = {.item = item, .word = kRealignedWord, .pixel = rows->pixel},
      .row_bytes = rows->row_bytes(),
      .src_start = rows->src_start};
  if (auto choice = choose_rows(*rows, start)) return choice;
  return choose_tiles(*rows, start);
}

}  // namespace devferry::detail

#include "hostcopy/transpose_tile.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "hostcopy/axes.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Axes that together step through consecutive items on one side of the copy.
struct Side {
  std::int64_t Axis::* stride;
  std::int64_t bytes;
  Axes axes = {};  ///< Innermost first.

  /// Takes the axis that continues this side out of `unused`, if there is one.
  bool grow(Axes& unused) {
    Axis* const next = std::ranges::find_if(
        unused, [&](const Axis& axis) { return std::abs(axis.*stride) == bytes; });
    if (next == unused.end()) return false;
    axes.push_back(*next);
    bytes *= next->extent;
    unused.erase(next);
    return true;
  }
};

/// Whether more rows of a band fall into one set of the first-level cache than it has ways, as
/// happens with strides near a multiple of the page size.
bool rows_collide(const std::vector<std::int64_t>& row_starts, std::int64_t item) {
  constexpr std::size_t kSets = 64;
  constexpr int kWays = 8;
  std::array<int, kSets> rows_in_set{};
  const auto band = std::min(row_starts.size(), static_cast<std::size_t>(kLineBytes / item));
  for (std::size_t i = 0; i < band; ++i) {
    const std::size_t set = static_cast<std::size_t>(row_starts[i]) / kLineBytes % kSets;
    if (++rows_in_set[set] > kWays) return true;
  }
  return false;
}

}  // namespace

std::optional<TransposeTile> TransposeTile::prepare(const CopyPlan& tile, const Kernels& kernels) {
  if (kLaneBytes % tile.run != 0) return std::nullopt;

  // An axis that could continue either side goes to the shorter one.
  Axes unused = tile.axes;
  Side column{&Axis::dst_stride, tile.run};
  Side row{&Axis::src_stride, tile.run};
  for (bool grown = true; grown;) {
    grown = column.bytes <= row.bytes ? column.grow(unused) || row.grow(unused)
                                      : row.grow(unused) || column.grow(unused);
  }
  if (column.axes.empty() || row.axes.empty() || std::min(column.bytes, row.bytes) < kLaneBytes) {
    return std::nullopt;
  }

  // Rows are read forwards, so a reversed axis is walked from its far end.
  Offsets start{0, 0};
  for (Axis& axis : row.axes) {
    if (axis.src_stride > 0) continue;
    start.dst += (axis.extent - 1) * axis.dst_stride;
    start.src += (axis.extent - 1) * axis.src_stride;
    axis = {axis.extent, -axis.dst_stride, -axis.src_stride};
  }
  std::ranges::reverse(column.axes);
  std::ranges::reverse(row.axes);

  TransposeTile prepared;
  prepared.kernels_ = &kernels;
  prepared.item_ = tile.run;
  prepared.row_starts_ = list_offsets(column.axes, &Axis::src_stride, start.src);
  prepared.column_starts_ = list_offsets(row.axes, &Axis::dst_stride, start.dst);
  prepared.matrices_ = list_offsets(unused);
  prepared.rows_collide_ = rows_collide(prepared.row_starts_, tile.run);
  return prepared;
}

void TransposeTile::copy(std::byte* dst, const std::byte* src, Lookahead& ahead) const {
  const Matrix matrix{row_starts_.data(), std::ssize(row_starts_), column_starts_.data(),
                      std::ssize(column_starts_), rows_collide_};
  for (const Offsets& at : matrices_)
    kernels_->transpose(dst + at.dst, src + at.src, item_, matrix, ahead);
}

}  // namespace devferry::detail::hostcopy

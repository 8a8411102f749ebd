#include "hostcopy/transpose_tile.hpp"

#include <algorithm>
#include <cstdlib>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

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

}  // namespace

std::optional<TransposeTile> TransposeTile::prepare(const CopyPlan& tile, const Kernels& kernels) {
  // An axis that could continue either side goes to the shorter one.
  Axes unused = tile.axes;
  Side column{&Axis::dst_stride, tile.run};
  Side row{&Axis::src_stride, tile.run};
  for (bool grown = true; grown;) {
    grown = column.bytes <= row.bytes ? column.grow(unused) || row.grow(unused)
                                      : row.grow(unused) || column.grow(unused);
  }
  if (column.axes.empty() || row.axes.empty()) return std::nullopt;
  TransposeTile prepared;
  // A misaligned store as wide as a cache line is slow where the columns share a few cache sets.
  const bool columns_collide = row.axes.front().dst_stride % kKiB == 0;
  const Kernels* set = columns_collide && kernels.narrower != nullptr ? kernels.narrower : &kernels;
  for (; prepared.kernel_ == nullptr; set = set->narrower) {
    if (set == nullptr) return std::nullopt;
    prepared.kernel_ = set->transposer(tile.run, column.bytes / tile.run, row.bytes / tile.run);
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

  prepared.row_starts_ = list_offsets(column.axes, &Axis::src_stride, start.src);
  prepared.column_starts_ = list_offsets(row.axes, &Axis::dst_stride, start.dst);
  prepared.matrices_ = list_offsets(unused);
  return prepared;
}

void TransposeTile::copy(std::byte* dst, const std::byte* src) const {
  const Matrix matrix{row_starts_.data(), std::ssize(row_starts_), column_starts_.data(),
                      std::ssize(column_starts_)};
  for (const Offsets& at : matrices_) kernel_(dst + at.dst, src + at.src, matrix);
}

}  // namespace devferry::detail::hostcopy

#include "hostcopy/tiled_copy.hpp"

#include <algorithm>
#include <utility>

#include "hostcopy/axes.hpp"
#include "hostcopy/loops.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Shorter rows are mostly partial lines, which cannot be streamed.
constexpr std::int64_t kMinStreamedRow = 2 * kLineBytes;

/// An inner loop with fewer iterations spends more time on setup than on copying.
constexpr std::int64_t kMinInnerExtent = 8;

/// Preparing a shuffle costs about as much as moving this many tiles run by run.
constexpr std::int64_t kMinShuffledTiles = 16;

/// A prefetch must be issued this many lines ahead for the data to arrive in time.
constexpr std::int64_t kMinLinesAhead = 96;

}  // namespace

LoopTile::LoopTile(const CopyPlan& tile) : run_(tile.run), axes_(tile.axes) {
  if (axes_.empty()) axes_.push_back({});
  // The tile is in the cache, so its loops can run in any order.
  if (axes_.back().extent < kMinInnerExtent) {
    Axis* const longest = std::ranges::max_element(axes_, {}, &Axis::extent);
    std::rotate(longest, longest + 1, axes_.end());
  }
}

void LoopTile::copy(std::byte* dst, const std::byte* src, Lookahead& /*ahead*/) const {
  copy_loops(dst, src, run_, axes_);
}

TiledCopy::TiledCopy(const Tiling& tiling, const Machine& machine, TileOptions options)
    : kernels_(machine.kernels),
      grid_(tiling.grid),
      stage_(options.stream ? lay_out_stage(tiling.tile) : Stage{}),
      method_(choose_method(streams() ? stage_.tile : tiling.tile, *kernels_,
                            options.read_gaps && index_count(grid_) >= kMinShuffledTiles)) {
  if (streams()) source_lines_ = source_lines(tiling.tile);
}

TiledCopy::Stage TiledCopy::lay_out_stage(const CopyPlan& tile) {
  const Rows rows = split_rows(tile);
  if (rows.row_bytes < kMinStreamedRow) return {};

  // Each row is preceded by one line for the end of the previous tile's row. A pitch of an odd
  // number of lines spreads the rows over all cache sets.
  const std::int64_t pitch = ((ceil_div(rows.row_bytes, kLineBytes) + 1) | 1) * kLineBytes;
  Stage stage{.tile = tile, .row_bytes = rows.row_bytes, .bytes = pitch};
  Axes outward(rows.across);
  for (std::size_t i = outward.size(); i-- > 0;) {
    stage.tile.axes[i].dst_stride = outward[i].src_stride = stage.bytes;
    stage.bytes *= outward[i].extent;
  }
  stage.rows = list_offsets(outward);
  return stage;
}

TiledCopy::Method TiledCopy::choose_method(const CopyPlan& tile, const Kernels& kernels,
                                           bool may_shuffle) {
  if (auto transpose = TransposeTile::prepare(tile, kernels)) return std::move(*transpose);
  if (may_shuffle) {
    if (auto shuffle = ShuffleTile::prepare(tile, kernels)) return std::move(*shuffle);
  }
  return LoopTile(tile);
}

const char* TiledCopy::name() const {
  return std::visit([]<class Tile>(const Tile& /*method*/) { return Tile::kName; }, method_);
}

void TiledCopy::copy_tile(std::byte* dst, const std::byte* src, Lookahead& ahead) const {
  std::visit([&](const auto& method) { method.copy(dst, src, ahead); }, method_);
}

void TiledCopy::copy(std::byte* dst, const std::byte* src, std::int64_t first, std::int64_t last,
                     std::byte* stage) const {
  if (!streams()) {
    for (std::int64_t index = first; index < last; ++index) {
      const Offsets tile = offsets_at(grid_, index);
      Lookahead none{src + tile.src, nullptr, nullptr};
      copy_tile(dst + tile.dst, src + tile.src, none);
    }
    return;
  }

  const StagedRows rows{stage_.rows.data(), std::ssize(stage_.rows), stage_.row_bytes};
  const std::int64_t line_count = std::ssize(source_lines_);
  const std::int64_t tiles_ahead = ceil_div(kMinLinesAhead, line_count);
  std::byte* const first_row = stage + kLineBytes;
  Seams seams{false, false};
  Offsets tile = offsets_at(grid_, first);
  for (const std::int64_t line : source_lines_) __builtin_prefetch(src + tile.src + line, 0, 2);
  for (std::int64_t index = first; index < last; ++index) {
    const Offsets next = index + 1 < last ? offsets_at(grid_, index + 1) : tile;
    seams = {seams.continued_by_next, next.dst == tile.dst + stage_.row_bytes};
    const Offsets later =
        tiles_ahead == 1 ? next : offsets_at(grid_, std::min(index + tiles_ahead, last - 1));
    Lookahead ahead{src + later.src, source_lines_.data(), source_lines_.data() + line_count};
    copy_tile(first_row, src + tile.src, ahead);
    kernels_->stream_rows(dst + tile.dst, first_row, rows, seams, ahead);
    tile = next;
  }
  kernels_->fence();
}

}  // namespace devferry::detail::hostcopy

#include "hostcopy/tiled_copy.hpp"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// The least length of a staged tile's rows. Shorter writes make poor use of memory's pages. Longer
/// rows need more source rows, which compete for the same cache sets.
constexpr std::int64_t kStagedRowBytes = 256;

/// A tile that goes straight to a cached destination has no stage to fit in, so it can be large.
/// Its rows are long, because the partial lines at their ends are fetched twice.
constexpr std::int64_t kUnstagedRowBytes = 512;

/// A prefetch must be issued this many lines ahead for the data to arrive in time.
constexpr std::int64_t kLinesAhead = 192;

/// The most destination rows that a sweep may write to. Each takes a line of the cache, and on
/// small pages an entry of the TLB.
constexpr std::int64_t kMaxOpenRows = 2048;

/// A thread's share must be enough to make each row this long, because the ends of its rows are
/// partial lines.
constexpr std::int64_t kMinOpenRowBytes = 4096;

/// The smallest page of any processor.
constexpr std::int64_t kPageBytes = 4 * kKiB;

/// Whether a whole page may lie between the source's runs.
bool may_skip_pages(const CopyPlan& plan) {
  std::int64_t reach = plan.src_run();
  for (const std::size_t i : source_order(plan.axes)) {
    const std::int64_t stride = std::abs(plan.axes[i].src_stride);
    if (stride - reach >= kPageBytes) return true;
    reach += (plan.axes[i].extent - 1) * stride;
  }
  return false;
}

/// Cache lines of the source to prefetch.
struct Lines {
  const std::byte* base;
  std::span<const std::int64_t> offsets;

  void prefetch() const {
    for (const std::int64_t offset : offsets) __builtin_prefetch(base + offset);
  }
};

/// Spreads prefetches over the stores of a tile. The kernel is fastest with at most one for each
/// line that it writes, so a few beyond that are issued here. With none, it is pointed at `cached`.
Lookahead pace(Lines ahead, const TileRows& rows, const std::byte* cached) {
  static constexpr std::int64_t kNoOffset = 0;
  if (ahead.offsets.empty()) return {cached, &kNoOffset, 0};
  const std::int64_t excess = std::ssize(ahead.offsets) - rows.lines;
  if (excess > 0 && excess <= rows.lines / 4) {
    Lines{ahead.base, ahead.offsets.first(static_cast<std::size_t>(excess))}.prefetch();
    ahead.offsets = ahead.offsets.subspan(static_cast<std::size_t>(excess));
  }
  return {ahead.base, ahead.offsets.data(), std::ssize(ahead.offsets) * rows.pace_per_line};
}

std::optional<TileRows> streamed_rows(const CopyPlan& tile, const Kernels& kernels, bool large) {
  if (!large || kernels.stream == nullptr || split_rows(tile).row_bytes < kLineBytes) {
    return std::nullopt;
  }
  return TileRows(tile);
}

CopyPlan without_single_steps(CopyPlan plan) {
  for (std::size_t i = plan.axes.size(); i-- > 0;) {
    if (plan.axes[i].extent == 1) plan.axes.erase(&plan.axes[i]);
  }
  return plan;
}

}  // namespace

TiledCopy::TileKind::TileKind(const Shape& shape, const Kernels& kernels, TileOptions options)
    : rows(streamed_rows(shape.plan, kernels, options.large)),
      gather(rows || shape.plan.conversion ? into_stage(shape.plan) : shape.plan, kernels,
             options.read_gaps ? shape.count : 0),
      in_order(into_stage(shape.plan).axes.empty()),
      units(unit_count(shape.plan)) {
  if (shape.plan.conversion && !rows) scatter.emplace(out_of_stage(shape.plan));
}

TiledCopy::TiledCopy(const CopyPlan& plan, const Machine& machine, TileOptions options)
    : kernels_(machine.kernels),
      options_(options),
      source_span_{plan.src_span().begin - plan.src_offset, plan.src_span().end - plan.src_offset},
      may_skip_pages_(may_skip_pages(plan)) {
  if (plan.conversion) converter_.emplace(*plan.conversion, *kernels_);
  const bool unstaged = !options.large && !converter_;
  const Extents tile = unstaged ? tile_extents(plan, machine.block_bytes / 2, kUnstagedRowBytes)
                                : tile_extents(plan, machine.tile_bytes, kStagedRowBytes);
  const Cuts blocks = cut(plan, unstaged ? tile : block_extents(plan, tile, machine.block_bytes));
  std::vector<Shape> tile_shapes;
  for (const Shape& block : list_shapes(plan, blocks)) add_block_kind(block, tile, tile_shapes);

  tiles_.reserve(tile_shapes.size());
  for (const Shape& shape : tile_shapes) {
    const TileKind& kind = tiles_.emplace_back(shape, *kernels_, options);
    if (kind.rows) max_rows_ = std::max(max_rows_, std::ssize(kind.rows->starts));
    if (!kind.rows && !kind.scatter) continue;
    // Streaming may load the line before a stage and the line after it.
    const std::int64_t bytes = std::max(shape.plan.bytes(), shape.plan.src_bytes());
    stage_bytes_ = std::max(stage_bytes_, round_up(bytes, kLineBytes) + (2 * kLineBytes));
  }
  const std::int64_t tile_rows = index_count(split_rows(tile_shapes.front().plan).across);
  // A cached copy needs no long reads. Without sweeps, threads share fewer destination lines.
  const std::int64_t open_rows =
      options.large ? std::min(kMaxOpenRows, plan.bytes() / options.threads / kMinOpenRowBytes) : 0;
  walk_ = Walk(plan, blocks, open_rows / (tracks_per_block_ * tile_rows));
}

void TiledCopy::add_block_kind(const Shape& block, const Extents& tile,
                               std::vector<Shape>& tile_shapes) {
  const Cuts cuts = cut(block.plan, tile);
  SmallVector<std::size_t, 6> indices;
  for (const Shape& shape : list_shapes(block.plan, cuts)) {
    const CopyPlan plan = without_single_steps(shape.plan);
    std::size_t index = 0;
    while (index < tile_shapes.size() && tile_shapes[index].plan.axes != plan.axes) ++index;
    if (index == tile_shapes.size()) tile_shapes.push_back({plan, 0});
    tile_shapes[index].count += block.count * shape.count;
    indices.push_back(index);
  }

  BlockKind& kind = blocks_.emplace_back();
  const Walk walk(block.plan, cuts, kMaxOpenRows);
  for (Cursor cursor(walk, 0); !cursor.at_end(); cursor.advance()) {
    kind.tiles.emplace_back(cursor.place()).shape = indices[cursor.place().shape];
  }
  tracks_per_block_ = std::max(tracks_per_block_, walk.tracks());
  if (options_.large) kind.lines = source_lines(block.plan);
}

std::int64_t TiledCopy::scratch_bytes() const {
  return stages_bytes() + (max_rows_ > 0 ? RowStreams::scratch_bytes(tracks(), max_rows_) : 0);
}

/// One thread's part in a copy.
class TiledCopy::ThreadCopy {
 public:
  ThreadCopy(const TiledCopy& whole, std::byte* dst, const std::byte* src, std::byte* scratch)
      : whole_(whole), dst_(dst), src_(src), scratch_(scratch) {
    if (whole.max_rows_ > 0) {
      streams_.emplace(*whole.kernels_, whole.tracks(), whole.max_rows_,
                       scratch + whole.stages_bytes());
    }
  }

  void copy(UnitRange range) {
    if (range.first != resumes_at_) start_at(range.first);
    for (; current_->position() < range.last; current_->advance()) copy_block(current_->place());
    resumes_at_ = range.last;
  }

 private:
  void start_at(std::int64_t position) {
    current_.emplace(whole_.walk_, position);
    if (!whole_.options_.large) return;
    ahead_ = current_;
    for (std::int64_t count = 0; count < kLinesAhead && !ahead_->at_end();) {
      const Lines lines = take_lines_ahead();
      lines.prefetch();
      count += std::ssize(lines.offsets);
    }
  }

  /// The lines of the first block that has not been prefetched.
  Lines take_lines_ahead() {
    if (!ahead_ || ahead_->at_end()) return {src_, {}};
    const Place block = ahead_->place();
    ahead_->advance();
    return {src_ + block.at.src, whole_.blocks_[block.shape].lines};
  }

  void copy_block(const Place& block) {
    const std::vector<Place>& tiles = whole_.blocks_[block.shape].tiles;
    auto [base, lines] = take_lines_ahead();
    const std::size_t share = lines.empty() ? 0 : (lines.size() + tiles.size() - 1) / tiles.size();
    for (const Place& tile : tiles) {
      const Lines ahead{base, lines.first(std::min(share, lines.size()))};
      lines = lines.subspan(ahead.offsets.size());
      copy_tile(whole_.tiles_[tile.shape], dst_ + block.at.dst + tile.at.dst,
                src_ + block.at.src + tile.at.src,
                (block.track * whole_.tracks_per_block_) + tile.track, ahead);
    }
  }

  void copy_tile(const TileKind& kind, std::byte* to, const std::byte* from, std::int64_t track,
                 const Lines& ahead) {
    if (kind.rows) {
      const Lookahead paced = pace(ahead, *kind.rows, from);
      streams_->write(track, *kind.rows, to, stage(kind, from), paced);
      return;
    }
    // The processor keeps up with a sequential read by itself.
    if (!kind.in_order) ahead.prefetch();
    if (kind.scatter) {
      kind.scatter->copy(to, stage(kind, from));
    } else {
      kind.gather.copy(to, from);
    }
  }

  /// Returns the tile in the destination's order and type.
  const std::byte* stage(const TileKind& kind, const std::byte* from) const {
    std::byte* const gathered = scratch_ + kLineBytes;
    if (!kind.in_order || !(whole_.converter_ || may_load_around(from, kind.units))) {
      kind.gather.copy(gathered, from);
      from = gathered;
    }
    if (!whole_.converter_) return from;
    std::byte* const converted = gathered + whole_.stage_bytes_;
    whole_.converter_->convert(converted, from, kind.units);
    return converted;
  }

  /// Whether a line on each side of these source bytes may be loaded.
  bool may_load_around(const std::byte* from, std::int64_t nbytes) const {
    // A page between the source's rows may be a guard page.
    const auto is_inside_page = [](const std::byte* edge) {
      const auto offset =
          static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(edge) % kPageBytes);
      return offset >= kLineBytes && offset <= kPageBytes - kLineBytes;
    };
    if (whole_.may_skip_pages_ && !(is_inside_page(from) && is_inside_page(from + nbytes)))
      return false;
    return whole_.options_.read_gaps && from - src_ - kLineBytes >= whole_.source_span_.begin &&
           from - src_ + nbytes + kLineBytes <= whole_.source_span_.end;
  }

  const TiledCopy& whole_;
  std::byte* dst_;
  const std::byte* src_;
  std::byte* scratch_;
  std::optional<RowStreams> streams_;
  std::optional<Cursor> current_;
  std::optional<Cursor> ahead_;
  std::int64_t resumes_at_ = -1;
};

void TiledCopy::copy(std::byte* dst, const std::byte* src, Worker& worker,
                     std::byte* scratch) const {
  ThreadCopy part(*this, dst, src, scratch);
  while (const std::optional<UnitRange> range = worker.take()) part.copy(*range);
}

}  // namespace devferry::detail::hostcopy

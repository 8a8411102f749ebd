#include "hostcopy/walk.hpp"

#include <algorithm>
#include <cstdlib>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// The target length of a sweep's contiguous reads. Each read from a new address opens a DRAM page.
/// Beyond this length that cost is negligible.
constexpr std::int64_t kBandBytes = 4096;

}  // namespace

Walk::Walk(const CopyPlan& plan, const Cuts& cuts, std::int64_t max_tracks) {
  Loops unplaced;
  std::size_t shape_bit = 1;
  for (std::size_t i = 0; i < cuts.size(); ++i) {
    const auto [count, extent, last_extent] = cuts[i];
    const Offsets step{extent * plan.axes[i].dst_stride, extent * plan.axes[i].src_stride};
    unplaced.push_back({count, step, 0, last_extent == extent ? 0 : shape_bit});
    if (last_extent != extent) shape_bit *= 2;
  }

  const Loop bands = place_sweep(plan, unplaced, max_tracks);
  for (std::size_t i = unplaced.size(); i-- > 0;) {
    if (unplaced[i].count > 1) loops_.push_back(unplaced[i]);
  }
  loops_.push_back(bands);
  if (bands.count == 1) last_band_width_ = loops_.front().count;
  for (const Loop& loop : loops_) size_ *= loop.count;
}

Walk::Loop Walk::place_sweep(const CopyPlan& plan, Loops& unplaced, std::int64_t max_tracks) {
  const std::size_t first_in_row = split_rows(plan).across.size();
  const auto continues_rows = [&](std::size_t axis) {
    return axis >= first_in_row && std::all_of(unplaced.begin() + axis + 1, unplaced.end(),
                                               [](const Loop& inner) { return inner.count == 1; });
  };

  for (const std::size_t i : source_stretch(plan).axes) {
    Loop loop = unplaced[i];
    if (loop.count == 1) continue;
    const std::int64_t parts = loop.count;
    // A loop that continues both the reads and the rows stays on its track, and needs no bands.
    if (!continues_rows(i)) {
      const std::int64_t widest =
          std::min(ceil_div(kBandBytes, std::abs(loop.step.src)), max_tracks / tracks_);
      if (widest < 2) break;
      loop.count = ceil_div(parts, ceil_div(parts, widest));
      loop.track_step = tracks_;
      tracks_ *= loop.count;
    }
    loops_.push_back(loop);
    unplaced[i].count = 1;
    if (const std::int64_t bands = ceil_div(parts, loop.count); bands > 1) {
      banded_loop_ = loops_.size() - 1;
      last_band_width_ = parts - ((bands - 1) * loop.count);
      return {bands, {loop.count * loop.step.dst, loop.count * loop.step.src}};
    }
  }
  return {};
}

Cursor::Cursor(const Walk& walk, std::int64_t position) : walk_(&walk), position_(position) {
  for (const Walk::Loop& loop : walk.loops_) {
    indices_.push_back(position % loop.count);
    position /= loop.count;
  }
  if (!locate()) advance();
}

void Cursor::advance() {
  do {
    ++position_;
    const Walk::Loop* loop = walk_->loops_.data();
    for (std::int64_t& index : indices_) {
      if (++index < loop++->count) break;
      index = 0;
    }
  } while (!locate());
}

bool Cursor::locate() {
  const std::span<const Walk::Loop> loops = walk_->loops_;
  const std::int64_t* const indices = indices_.data();
  const std::size_t banded = walk_->banded_loop_;
  const bool in_last_band = indices_.back() + 1 == loops.back().count;
  if (in_last_band && indices[banded] >= walk_->last_band_width_) return false;

  Place place{{0, 0}, 0, 0};
  for (std::size_t i = 0; i < loops.size(); ++i) {
    const Walk::Loop& loop = loops[i];
    place.at.dst += indices[i] * loop.step.dst;
    place.at.src += indices[i] * loop.step.src;
    place.track += indices[i] * loop.track_step;
    const bool last = i == banded ? in_last_band && indices[i] + 1 == walk_->last_band_width_
                                  : indices[i] + 1 == loop.count;
    if (last) place.shape |= loop.last_shape;
  }
  place_ = place;
  return true;
}

}  // namespace devferry::detail::hostcopy

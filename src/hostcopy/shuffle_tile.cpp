#include "hostcopy/shuffle_tile.hpp"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Rows are limited to this size, because computing the patterns costs a few nanoseconds per byte.
constexpr std::int64_t kMaxRowBytes = 32 * kKiB;

/// Rough costs, in loads and stores, of one scalar move, of starting a sweep, and of starting a
/// pattern.
constexpr std::int64_t kMoveCost = 2;
constexpr std::int64_t kSweepCost = 16;
constexpr std::int64_t kPatternCost = 32;

/// Extends the last sweep if `lane` is its next step, and otherwise starts a new sweep.
void append_lane(std::vector<Sweep>& sweeps, Offsets lane) {
  if (!sweeps.empty()) {
    Sweep& last = sweeps.back();
    const Offsets distance{lane.dst - last.first.dst, lane.src - last.first.src};
    if (last.count == 1) last.step = distance;
    if (distance.dst == last.count * last.step.dst && distance.src == last.count * last.step.src) {
      ++last.count;
      return;
    }
  }
  sweeps.push_back({lane, {0, 0}, 1});
}

}  // namespace

/// Long rows waste no part of a lane, but short rows have fewer patterns. So this tries each number
/// of innermost axes as the row, and keeps the cheapest.
std::optional<ShuffleTile> ShuffleTile::prepare(const CopyPlan& tile, const Kernels& kernels) {
  if (kernels.shuffle == nullptr || tile.run >= kLaneBytes) return std::nullopt;

  // Plain loops take one move for a run of a power of two, and two for any other.
  const bool one_move = std::has_single_bit(static_cast<std::uint64_t>(tile.run));
  std::int64_t lowest_cost = index_count(tile.axes) * (one_move ? 1 : 2) * kMoveCost;
  std::optional<ShuffleTile> cheapest;

  const std::span<const Axis> axes = tile.axes;
  const std::size_t contiguous_axes = split_rows(tile).within.size();
  for (std::size_t inner = 1; inner <= contiguous_axes; ++inner) {
    const CopyPlan row{tile.run, 0, 0, Axes(axes.last(inner))};
    if (row.bytes() < kLaneBytes || row.src_span().size() < kLaneBytes) continue;
    if (row.bytes() > kMaxRowBytes) break;
    ShuffleTile candidate(row, Axes(axes.first(axes.size() - inner)), kernels);
    if (const std::int64_t cost = candidate.cost(); cost < lowest_cost) {
      lowest_cost = cost;
      cheapest = std::move(candidate);
    }
  }
  return cheapest;
}

ShuffleTile::ShuffleTile(const CopyPlan& row, Axes across, const Kernels& kernels)
    : kernels_(&kernels) {
  const std::int64_t row_bytes = row.bytes();
  const std::int64_t span_end = row.src_span().end;
  Axes bytes = row.axes;
  bytes.push_back({row.run, 1, 1});
  const std::vector<std::int64_t> origins = list_offsets(bytes, &Axis::src_stride);

  // Sweeps go along the row, unless going down the rows makes them longer.
  std::optional<Axis> down;
  Axis* const longest = std::ranges::max_element(across, {}, &Axis::extent);
  if (longest != across.end() && longest->extent * kLaneBytes > row_bytes) {
    down = *longest;
    across.erase(longest);
  }
  rows_ = list_offsets(across);

  for (std::int64_t next = 0; next < row_bytes; next += kLaneBytes) {
    const std::int64_t at = std::min(next, row_bytes - kLaneBytes);
    const std::int64_t* const lane = origins.data() + at;
    Sources sources{};
    for (std::size_t i = 0; i < kLaneBytes; ++i) sources.bytes[i] = lane[i] - lane[0];
    sources.last_load = std::min(std::ranges::max(sources.bytes), span_end - kLaneBytes - lane[0]);

    std::vector<Sweep>& sweeps = pattern_for(sources).sweeps;
    if (down) {
      sweeps.push_back({{at, lane[0]}, {down->dst_stride, down->src_stride}, down->extent});
    } else {
      append_lane(sweeps, {at, lane[0]});
    }
  }
}

std::int64_t ShuffleTile::cost() const {
  std::int64_t row_cost = 0;
  for (const Pattern& pattern : patterns_) {
    row_cost += kPatternCost;
    for (const Sweep& sweep : pattern.sweeps) {
      row_cost += kSweepCost + (sweep.count * (std::ssize(pattern.windows) + 1));
    }
  }
  return row_cost * std::ssize(rows_);
}

/// Covers a lane's source bytes with the fewest windows. Each window starts at the lowest byte that
/// is not yet covered.
std::vector<Window> ShuffleTile::cover(const Sources& sources) {
  auto ascending = sources.bytes;
  std::ranges::sort(ascending);
  std::vector<Window> windows;
  for (const std::int64_t byte : ascending) {
    if (!windows.empty() && byte < windows.back().offset + kLaneBytes) continue;
    Window window{{}, std::min(byte, sources.last_load)};
    for (std::size_t i = 0; i < kLaneBytes; ++i) {
      const std::int64_t index = sources.bytes[i] - window.offset;
      window.indices[i] =
          index >= 0 && index < kLaneBytes ? static_cast<std::uint8_t>(index) : kNoByte;
    }
    windows.push_back(window);
  }
  return windows;
}

ShuffleTile::Pattern& ShuffleTile::pattern_for(const Sources& sources) {
  const auto found = std::ranges::find(patterns_, sources, &Pattern::sources);
  if (found != patterns_.end()) return *found;
  patterns_.push_back({sources, cover(sources), {}});
  return patterns_.back();
}

void ShuffleTile::copy(std::byte* dst, const std::byte* src, Lookahead& ahead) const {
  for (const Offsets& row : rows_) {
    for (const Pattern& pattern : patterns_) {
      kernels_->shuffle(dst + row.dst, src + row.src, pattern.windows.data(),
                        std::ssize(pattern.windows), pattern.sweeps.data(),
                        std::ssize(pattern.sweeps), ahead.tile - src);
    }
  }
}

}  // namespace devferry::detail::hostcopy

#include "hostcopy/shuffle_tile.hpp"

#include <algorithm>
#include <bit>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Working out the patterns costs a few nanoseconds a byte, so a longer row is done in pieces.
constexpr std::int64_t kMaxRowBytes = 16 * kKiB;

/// A call that starts on a pattern costs about as much as this many loads.
constexpr std::int64_t kPatternCost = 8;

/// Extends the last sweep if it leads to `lane`, and starts a new one otherwise.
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

std::optional<ShuffleTile> ShuffleTile::prepare(const CopyPlan& tile, const Kernels& kernels) {
  if (kernels.shuffle == nullptr || tile.run >= kLaneBytes) return std::nullopt;

  auto [across, within, row_bytes] = split_rows(tile);
  while (row_bytes > kMaxRowBytes && within.size() > 2) {
    row_bytes /= within.front().extent;
    within = within.subspan(1);
    across = {across.data(), across.size() + 1};
  }
  CopyPlan row{tile.run, 0, 0, Axes(within)};
  const ByteRange span = row.src_span();
  if (row_bytes < kLaneBytes || span.size() < kLaneBytes) return std::nullopt;
  row.axes.push_back({tile.run, 1, 1});
  const std::vector<std::int64_t> origins = list_offsets(row.axes, &Axis::src_stride);

  ShuffleTile prepared;
  std::int64_t loads = 0;
  for (std::int64_t next = 0; next < row_bytes; next += kLaneBytes) {
    const std::int64_t at = std::min(next, row_bytes - kLaneBytes);
    const std::int64_t* const lane = origins.data() + at;
    Sources sources{};
    std::int64_t highest = 0;
    for (std::size_t i = 0; i < kLaneBytes; ++i) {
      sources.bytes[i] = lane[i] - lane[0];
      highest = std::max(highest, sources.bytes[i]);
    }
    sources.last_load = std::min(highest, span.end - kLaneBytes - lane[0]);
    Pattern& pattern = prepared.pattern_for(sources);
    loads += std::ssize(pattern.windows) + (pattern.sweeps.empty() ? kPatternCost : 0);
    append_lane(pattern.sweeps, {at, lane[0]});
  }

  // Plain loops take one move for a run of a power of two, and two for any other.
  const bool one_move = std::has_single_bit(static_cast<std::uint64_t>(tile.run));
  if (loads >= row_bytes / tile.run * (one_move ? 1 : 2)) return std::nullopt;
  prepared.kernels_ = &kernels;
  prepared.rows_ = list_offsets(across);
  return prepared;
}

/// The fewest windows: each starts at the lowest byte that is still missing.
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

void ShuffleTile::copy(std::byte* dst, const std::byte* src) const {
  for (const Offsets& row : rows_) {
    for (const Pattern& pattern : patterns_) {
      kernels_->shuffle(dst + row.dst, src + row.src, pattern.windows.data(),
                        std::ssize(pattern.windows), pattern.sweeps.data(),
                        std::ssize(pattern.sweeps));
    }
  }
}

}  // namespace devferry::detail::hostcopy

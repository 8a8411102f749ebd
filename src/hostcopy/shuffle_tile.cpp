#include "hostcopy/shuffle_tile.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Rough costs, in loads and stores, of one scalar move, of starting a sweep, and of starting a
/// pattern.
constexpr std::int64_t kMoveCost = 2;
constexpr std::int64_t kSweepCost = 16;
constexpr std::int64_t kPatternCost = 32;

/// The same for preparing a row, and for each byte whose origin has to be traced.
constexpr std::int64_t kRowPreparationCost = 4096;
constexpr std::int64_t kBytePreparationCost = 64;

/// The bytes after which the vectors of a row repeat, shifted along its outermost axis. If they do
/// not repeat, it is the length of the row.
std::int64_t period_of(const CopyPlan& row, std::int64_t width) {
  return std::min(std::lcm(row.axes.front().dst_stride, width), row.bytes());
}

/// Covers a vector's source bytes with the fewest windows, whose offsets are relative to its first
/// byte. Each window starts at the lowest byte that is not yet covered, or else at `last_load`.
std::vector<Window> cover(std::span<const std::int64_t> origins, std::int64_t last_load) {
  constexpr std::int64_t kNone = std::numeric_limits<std::int64_t>::max();
  std::vector<Window> windows;
  for (std::int64_t lowest = std::ranges::min(origins); lowest != kNone;) {
    const std::int64_t start = std::min(lowest, last_load);
    Window& window = windows.emplace_back(Window{{}, start - origins.front()});
    lowest = kNone;
    for (std::size_t i = 0; i < origins.size(); ++i) {
      const std::int64_t index = origins[i] - start;
      const bool beyond = index >= std::ssize(origins);
      window.indices[i] = index < 0 || beyond ? kNoByte : static_cast<std::uint8_t>(index);
      if (beyond) lowest = std::min(lowest, origins[i]);
    }
  }
  return windows;
}

bool same_windows(const std::vector<Window>& a, const std::vector<Window>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(Window)) == 0;
}

}  // namespace

/// Long rows waste no part of a vector, but short rows have fewer patterns. So this tries each
/// number of innermost axes as the row, with each width of vector, and keeps the cheapest.
std::optional<ShuffleTile> ShuffleTile::prepare(const CopyPlan& tile, const Kernels& kernels,
                                                std::int64_t uses) {
  if (kernels.shuffle == nullptr || tile.run >= kLaneBytes || uses == 0) return std::nullopt;

  // Plain loops take one move for a run of a power of two, and two for any other.
  const bool one_move = std::has_single_bit(static_cast<std::uint64_t>(tile.run));
  std::int64_t lowest_cost = index_count(tile.axes) * (one_move ? 1 : 2) * kMoveCost;
  std::optional<ShuffleTile> cheapest;

  const std::span<const Axis> axes = tile.axes;
  const std::size_t contiguous_axes = split_rows(tile).within.size();
  for (const Kernels* set = &kernels; set != nullptr; set = set->narrower) {
    const std::int64_t width = set->shuffle_bytes;
    for (std::size_t inner = 1; inner <= contiguous_axes; ++inner) {
      const CopyPlan row{tile.run, 0, 0, Axes(axes.last(inner))};
      if (std::min(row.bytes(), row.src_span().size()) < width) continue;
      // At best, each vector takes one load and one store. A try has to be able to pay for itself
      // twice over, because most end well short of the best.
      const std::int64_t preparation =
          kRowPreparationCost + ((period_of(row, width) + width) * kBytePreparationCost);
      if (2 * preparation / uses >= lowest_cost - (2 * tile.bytes() / width)) continue;
      ShuffleTile candidate(row, Axes(axes.first(axes.size() - inner)), *set);
      if (const std::int64_t cost = candidate.cost(); cost < lowest_cost) {
        lowest_cost = cost;
        cheapest = std::move(candidate);
      }
    }
  }
  return cheapest;
}

ShuffleTile::ShuffleTile(const CopyPlan& row, Axes across, const Kernels& kernels)
    : kernels_(&kernels) {
  const std::int64_t width = kernels.shuffle_bytes;
  const std::int64_t row_bytes = row.bytes();
  const std::int64_t last_load = row.src_span().end - width;
  const Axis outermost = row.axes.front();
  const std::int64_t period = period_of(row, width);
  const Offsets repeat{period, period / outermost.dst_stride * outermost.src_stride};

  // The origin of each byte of the vectors that start in the first period.
  Axes bytes = row.axes;
  bytes.front().extent = std::min(outermost.extent, ceil_div(period + width, outermost.dst_stride));
  bytes.push_back({row.run, 1, 1});
  const std::vector<std::int64_t> table = list_offsets(bytes, &Axis::src_stride);
  const auto origins_at = [&](std::int64_t at) {
    return std::span(table.data() + (at % period), static_cast<std::size_t>(width));
  };

  // Sweeps go along the row, unless going down the rows makes them longer.
  Axis down;
  Axis* const longest = std::ranges::max_element(across, {}, &Axis::extent);
  if (longest != across.end() && longest->extent > row_bytes / period) {
    down = *longest;
    across.erase(longest);
  }
  rows_ = list_offsets(across);

  const auto add_sweep = [&](std::int64_t at, Offsets step, std::int64_t count) {
    const std::int64_t shift = at / period * repeat.src;
    add(origins_at(at), last_load - shift, {{at, origins_at(at).front() + shift}, step, count});
  };
  const auto add_vector = [&](std::int64_t at) {
    add_sweep(at, {down.dst_stride, down.src_stride}, down.extent);
  };
  const std::int64_t last_vector = row_bytes - width;
  for (std::int64_t phase = 0; phase < period && phase <= last_vector; phase += width) {
    // A vector near the end of the source span needs windows of its own, which start earlier.
    const std::int64_t highest = std::ranges::max(origins_at(phase));
    const auto is_alone = [&](std::int64_t at) {
      return down.extent > 1 || highest + (at / period * repeat.src) > last_load;
    };
    std::int64_t first = phase;
    std::int64_t last = phase + ((last_vector - phase) / period * period);
    for (; first <= last && is_alone(first); first += period) add_vector(first);
    for (; first <= last && is_alone(last); last -= period) add_vector(last);
    if (first <= last) add_sweep(first, repeat, ((last - first) / period) + 1);
  }
  if (row_bytes % width != 0) add_vector(last_vector);
}

void ShuffleTile::add(std::span<const std::int64_t> origins, std::int64_t last_load,
                      const Sweep& sweep) {
  std::vector<Window> windows = cover(origins, last_load);
  for (Pattern& pattern : patterns_) {
    if (!same_windows(pattern.windows, windows)) continue;
    pattern.sweeps.push_back(sweep);
    return;
  }
  patterns_.push_back({std::move(windows), {sweep}});
}

std::int64_t ShuffleTile::cost() const {
  // An access to a vector as wide as a cache line usually touches two. A window that is not held in
  // registers has to be loaded as well.
  const std::int64_t access_cost = kernels_->shuffle_bytes == kLineBytes ? 2 : 1;
  std::int64_t row_cost = 0;
  for (const Pattern& pattern : patterns_) {
    const std::int64_t windows = std::ssize(pattern.windows);
    const std::int64_t accesses = 1 + (windows > kMaxHeldWindows ? 2 * windows : windows);
    row_cost += kPatternCost;
    for (const Sweep& sweep : pattern.sweeps) {
      row_cost += kSweepCost + (sweep.count * accesses * access_cost);
    }
  }
  return row_cost * std::ssize(rows_);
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

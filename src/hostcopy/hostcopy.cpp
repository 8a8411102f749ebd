#include "hostcopy/hostcopy.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <optional>

#include "hostcopy/axes.hpp"
#include "hostcopy/converting.hpp"
#include "hostcopy/loops.hpp"
#include "hostcopy/pages.hpp"
#include "hostcopy/simd/lines.hpp"
#include "hostcopy/tile.hpp"
#include "hostcopy/tiled_copy.hpp"
#include "hostcopy/work_split.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Preparing tiles takes a microsecond or two, in which plain loops copy this many runs.
constexpr std::int64_t kMinTiledRuns = 4096;

/// A shorter inner loop spends too much of its time starting, so a tile picks another.
constexpr std::int64_t kMinSparseLoop = 32;

/// Runs of at least this size are already long contiguous accesses on both sides.
constexpr std::int64_t kLongRun = 4 * kKiB;

/// In the cache, long runs are copied about this many times faster than tiles. A copy of long runs
/// must therefore be this many times larger before threads or streaming stores help.
constexpr std::int64_t kLongRunAdvantage = 4;

/// In a copy too large for the cache, long runs below this size go through tiles all the same,
/// because tiles prefetch the next run and stream the cache line that two runs share.
constexpr std::int64_t kMinStreamedRun = 32 * kKiB;

/// Estimates the cost of a copy, as the size in bytes of a tiled copy that would take as long. It
/// counts the source's cache lines, because the time of a sparse copy depends on the lines it
/// reads.
std::int64_t estimated_cost(const CopyPlan& plan) {
  if (plan.run >= kLongRun) return (plan.bytes() + plan.src_bytes()) / (2 * kLongRunAdvantage);
  const std::int64_t lines = std::min(index_count(plan.axes), plan.src_span().size() / kLineBytes);
  return std::max({plan.bytes(), plan.src_bytes(), lines * kLineBytes});
}

/// Whether a copy is too large to stay in the cache.
bool is_large(const CopyPlan& plan, const Machine& machine) {
  return std::min(plan.bytes(), estimated_cost(plan)) >= machine.min_stream_bytes;
}

/// Whether the plan's own loops already read the source in order, and its runs lie too far apart on
/// one side to share a vector. A face of a grid is like that. In the cache, tiles then gain
/// nothing.
bool is_sparse_and_in_order(const CopyPlan& plan) {
  if (plan.axes.empty()) return false;
  const Axis& inner = plan.axes.back();
  const auto is_outer = [&](const Axis& axis) {
    return std::abs(axis.src_stride) >= std::abs(inner.src_stride);
  };
  return inner.extent >= kMinSparseLoop &&
         (std::abs(inner.src_stride) >= kLineBytes || inner.dst_stride >= kLineBytes) &&
         std::ranges::all_of(plan.axes, is_outer);
}

/// Whether the plan transposes one matrix with long sides. The vector kernels go through that in
/// bands, which serve as tiles for as long as the matrix is in the cache.
bool is_one_matrix(const CopyPlan& plan) {
  if (plan.axes.size() != 2 || kLaneBytes % plan.run != 0) return false;
  const Axis& outer = plan.axes[0];
  const Axis& inner = plan.axes[1];
  return std::abs(outer.src_stride) == plan.run && inner.dst_stride == plan.run &&
         std::min(outer.extent, inner.extent) >= kLineBytes;
}

enum class Route : std::uint8_t { Loops, LongRuns, OneTile, Tiles };

Route choose_route(const CopyPlan& plan, const Machine& machine) {
  if (plan.is_ordered()) return Route::Loops;
  if (plan.run < kLongRun) {
    const bool small = index_count(plan.axes) < kMinTiledRuns && plan.bytes() < machine.task_bytes;
    if (small) return Route::Loops;
    const std::int64_t cost = estimated_cost(plan);
    const bool takes_one_thread = cost < 2 * machine.task_bytes;
    if (takes_one_thread && is_sparse_and_in_order(plan)) return Route::Loops;
    // Cutting a copy that fits in the cache would only take time.
    const bool uncut = cost <= machine.block_bytes || (takes_one_thread && is_one_matrix(plan));
    return uncut && !plan.conversion ? Route::OneTile : Route::Tiles;
  }
  const bool tiled = !plan.axes.empty() && plan.run < kMinStreamedRun && is_large(plan, machine);
  return tiled ? Route::Tiles : Route::LongRuns;
}

bool streams_long_runs(const CopyPlan& plan, const Machine& machine) {
  return machine.kernels->stream != nullptr && is_large(plan, machine);
}

WorkSplit split_work(const CopyPlan& plan, std::int64_t units, const Machine& machine) {
  return {units, estimated_cost(plan) / machine.task_bytes};
}

TileOptions tile_options(const CopyPlan& plan, const Machine& machine, bool read_gaps) {
  return {is_large(plan, machine), read_gaps, split_work(plan, plan.bytes(), machine).threads()};
}

/// Copies a plan of long runs. The work is divided among threads by bytes or elements, so that even
/// a single huge run is shared.
void run_long(const CopyPlan& plan, std::byte* dst, const std::byte* src, const Machine& machine) {
  const Kernels& kernels = *machine.kernels;
  const bool stream = streams_long_runs(plan, machine);
  const Axis run = plan.run_as_axis();
  const std::int64_t piece_bytes = stream ? machine.max_stream_piece : plan.run + kLineBytes;
  std::optional<Converter> converter;
  if (plan.conversion) converter.emplace(*plan.conversion, kernels);
  split_work(plan, unit_count(plan), machine).run([&](Worker& worker) {
    while (const std::optional<UnitRange> range = worker.take()) {
      for (auto [first, last] = *range; first < last;) {
        const Offsets at = offsets_at(plan.axes, first / run.extent);
        const std::int64_t skipped = first % run.extent;
        std::byte* const to = dst + at.dst + (skipped * run.dst_stride);
        // A piece ends on a cache line, so that only the ends of a run leave partial ones.
        const std::int64_t most = (piece_bytes - simd::bytes_into_line(to)) / run.dst_stride;
        const std::int64_t count = std::min({run.extent - skipped, last - first, most});
        const std::byte* const from = src + at.src + (skipped * run.src_stride);
        if (!converter) {
          (stream ? kernels.stream : kernels.copy)(to, from, count);
        } else if (stream) {
          converter->stream(to, from, count);
        } else {
          converter->convert(to, from, count);
        }
        first += count;
      }
    }
    if (stream) kernels.fence();
  });
}

/// Whether the source and destination spans overlap. If so, another thread may be writing to the
/// gaps between the source's runs.
bool sides_interleave(const CopyPlan& plan, const std::byte* dst, const std::byte* src) {
  const auto distance = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(dst) -
                                                  reinterpret_cast<std::uintptr_t>(src));
  const ByteRange written = plan.dst_span();
  return plan.src_span().intersects({written.begin + distance, written.end + distance});
}

void run_tiles(const CopyPlan& plan, std::byte* dst, const std::byte* src, const Machine& machine,
               bool read_gaps) {
  const TiledCopy tiles(plan, machine, tile_options(plan, machine, read_gaps));
  const WorkSplit split = split_work(plan, tiles.units(), machine);
  const std::int64_t each = tiles.scratch_bytes();
  const HostBlock scratch = each > 0 ? allocate_host(split.threads() * each) : HostBlock{};
  split.run([&](Worker& worker) {
    tiles.copy(dst, src, worker, scratch.bytes.get() + (worker.index() * each));
  });
}

}  // namespace

void run(const CopyPlan& plan, std::byte* dst, const std::byte* src) {
  run(plan, dst, src, this_machine());
}

void run(const CopyPlan& plan, std::byte* dst, const std::byte* src, const Machine& machine) {
  if (plan.run == 0) return;
  std::byte* const to = dst + plan.dst_offset;
  const std::byte* const from = src + plan.src_offset;
  if (plan.axes.empty() && !plan.conversion && plan.run < machine.task_bytes) {
    if (plan.run < kLongRun) {
      std::memcpy(to, from, static_cast<std::size_t>(plan.run));
    } else {
      machine.kernels->copy(to, from, plan.run);
    }
    return;
  }
  const Route route = choose_route(plan, machine);
  if (route == Route::Loops && !plan.conversion) {
    copy_loops(to, from, plan.run, plan.axes);
  } else if (route == Route::Loops) {
    convert_in_loops(plan, to, from, *machine.kernels);
  } else if (route == Route::LongRuns) {
    run_long(plan, to, from, machine);
  } else if (route == Route::OneTile) {
    Tile(plan, *machine.kernels, sides_interleave(plan, dst, src) ? 0 : 1).copy(to, from);
  } else {
    run_tiles(plan, to, from, machine, !sides_interleave(plan, dst, src));
  }
}

void stream_piece(const CopyPlan& plan, std::byte* dst, const std::byte* src) {
  if (plan.run < kLongRun) {
    run(plan, dst, src);
    return;
  }
  Machine machine = this_machine();
  machine.min_stream_bytes = 0;
  machine.task_bytes = std::numeric_limits<std::int64_t>::max();
  run_long(plan, dst + plan.dst_offset, src + plan.src_offset, machine);
}

void stream_large_piece(const CopyPlan& plan, std::byte* dst, const std::byte* src) {
  Machine machine = this_machine();
  machine.min_stream_bytes = 0;
  run(plan, dst, src, machine);
}

bool outgrows_cache(std::int64_t nbytes) { return is_large({.run = nbytes}, this_machine()); }

std::string describe(const CopyPlan& plan) { return describe(plan, this_machine()); }

std::string describe(const CopyPlan& plan, const Machine& machine) {
  const Route route = choose_route(plan, machine);
  if (route == Route::Loops && plan.conversion) {
    return concat("converting loops, ", machine.kernels->name);
  }
  if (route == Route::Loops) return plan.axes.empty() ? "memcpy" : "plain loops";

  const char* method = "contiguous runs";
  bool streams = streams_long_runs(plan, machine);
  std::int64_t units = unit_count(plan);
  if (route == Route::OneTile) {
    method = Tile(plan, *machine.kernels, 1).name();
    streams = false;
    units = 1;
  } else if (route == Route::Tiles) {
    const TiledCopy tiles(plan, machine, tile_options(plan, machine, true));
    method = tiles.name();
    streams = tiles.streams();
    units = tiles.units();
  }
  const std::int64_t threads = split_work(plan, units, machine).threads();
  return concat(method, plan.conversion ? " with conversion, " : ", ", machine.kernels->name,
                streams ? ", streaming stores, " : ", ", threads,
                threads == 1 ? " thread" : " threads");
}

}  // namespace devferry::detail::hostcopy

#include "hostcopy/hostcopy.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "hostcopy/axes.hpp"
#include "hostcopy/converting.hpp"
#include "hostcopy/loops.hpp"
#include "hostcopy/pages.hpp"
#include "hostcopy/tiled_copy.hpp"
#include "hostcopy/tiling.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"
#include "threads/thread_pool.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Preparing tiles takes a microsecond or two, in which plain loops copy this many runs.
constexpr std::int64_t kMinTiledRuns = 4096;

/// Runs of at least this size are already long contiguous accesses on both sides, so tiling gains
/// nothing.
constexpr std::int64_t kLongRun = 4 * kKiB;

/// Each task starts with cold prefetchers, so large copies use few tasks: just enough to balance
/// threads that run at different speeds.
constexpr std::int64_t kTasksPerThread = 16;

/// In the cache, long runs are copied about this many times faster than tiles. A copy of long runs
/// must therefore be this many times larger before threads or streaming stores help.
constexpr std::int64_t kLongRunAdvantage = 4;

enum class Route : std::uint8_t { Loops, LongRuns, Tiles };

Route choose_route(const CopyPlan& plan, const Machine& machine) {
  if (plan.is_ordered()) return Route::Loops;
  if (plan.run >= kLongRun) return Route::LongRuns;
  const bool small = index_count(plan.axes) < kMinTiledRuns && plan.bytes() < machine.task_bytes;
  return small ? Route::Loops : Route::Tiles;
}

/// Estimates the cost of a copy, as the size in bytes of a tiled copy that would take as long. It
/// counts the source's cache lines, because the time of a sparse copy depends on the lines it
/// reads.
std::int64_t estimated_cost(const CopyPlan& plan) {
  if (plan.run >= kLongRun) return plan.bytes() / kLongRunAdvantage;
  const std::int64_t lines = std::min(index_count(plan.axes), plan.src_span().size() / kLineBytes);
  return std::max(plan.bytes(), lines * kLineBytes);
}

bool wants_streaming(const CopyPlan& plan, const Machine& machine) {
  return machine.kernels->stream != nullptr &&
         std::min(plan.bytes(), estimated_cost(plan)) >= machine.min_stream_bytes;
}

/// Divides a range of work among threads.
class WorkSplit {
 public:
  WorkSplit(const CopyPlan& plan, std::int64_t units, const Machine& machine)
      : units_(units),
        tasks_(std::clamp<std::int64_t>(estimated_cost(plan) / machine.task_bytes, 1, units)) {
    if (tasks_ == 1) return;
    threads_ = std::min<std::int64_t>(thread_count(), tasks_);
    tasks_ = threads_ == 1 ? 1 : std::min(tasks_, threads_ * kTasksPerThread);
  }

  std::int64_t threads() const { return threads_; }

  /// Calls `work(first, last, thread)` until all units are done.
  void run(FunctionRef<void(std::int64_t, std::int64_t, std::int64_t)> work) const {
    const std::int64_t step = ceil_div(units_, tasks_);
    std::atomic<std::int64_t> next = 0;
    parallel_for(threads_, [&](std::int64_t thread) {
      for (std::int64_t first = next.fetch_add(step); first < units_;
           first = next.fetch_add(step)) {
        work(first, std::min(first + step, units_), thread);
      }
    });
  }

 private:
  std::int64_t units_;
  std::int64_t tasks_;
  std::int64_t threads_ = 1;
};

/// Copies a plan of long runs. The work is divided among threads by bytes, so that even a single
/// huge run is shared.
void run_long(const CopyPlan& plan, std::byte* dst, const std::byte* src, const Machine& machine,
              bool stream) {
  const Kernels& kernels = *machine.kernels;
  const WorkSplit split(plan, plan.bytes(), machine);
  split.run([&](std::int64_t first, std::int64_t last, std::int64_t /*thread*/) {
    while (first < last) {
      const Offsets run = offsets_at(plan.axes, first / plan.run);
      const std::int64_t skipped = first % plan.run;
      const std::int64_t nbytes = std::min(plan.run - skipped, last - first);
      std::byte* const to = dst + plan.dst_offset + run.dst + skipped;
      const std::byte* const from = src + plan.src_offset + run.src + skipped;
      (stream ? kernels.stream : kernels.copy)(to, from, nbytes);
      first += nbytes;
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

void run_tiles(const Tiling& tiling, const CopyPlan& plan, std::byte* dst, const std::byte* src,
               const Machine& machine, TileOptions options) {
  const TiledCopy tiles(tiling, machine, options);
  const WorkSplit split(plan, index_count(tiling.grid), machine);
  const HostBlock stages =
      tiles.streams() ? allocate_host(split.threads() * tiles.stage_bytes()) : HostBlock{};
  split.run([&](std::int64_t first, std::int64_t last, std::int64_t thread) {
    tiles.copy(dst + plan.dst_offset, src + plan.src_offset, first, last,
               stages.bytes.get() + (thread * tiles.stage_bytes()));
  });
}

void run_loops(const CopyPlan& plan, std::byte* dst, const std::byte* src) {
  if (!plan.axes.empty()) {
    copy_loops(dst + plan.dst_offset, src + plan.src_offset, plan.run, plan.axes);
  } else if (plan.run > 0) {
    std::memcpy(dst + plan.dst_offset, src + plan.src_offset, static_cast<std::size_t>(plan.run));
  }
}

/// Runs a plan, or one of the edges that its tiles leave over. The edges are smaller plans that use
/// the same options as the whole copy.
void run_part(const CopyPlan& plan, std::byte* dst, const std::byte* src, const Machine& machine,
              Route route, TileOptions options) {
  if (route == Route::Loops) {
    run_loops(plan, dst, src);
  } else if (route == Route::LongRuns) {
    run_long(plan, dst, src, machine, options.stream);
  } else {
    const Tiling tiling = cut_into_tiles(plan, machine.tile_bytes);
    run_tiles(tiling, plan, dst, src, machine, options);
    for (const CopyPlan& edge : tiling.leftovers) {
      run_part(edge, dst, src, machine, choose_route(edge, machine), options);
    }
  }
}

}  // namespace

void run(const CopyPlan& plan, std::byte* dst, const std::byte* src) {
  run(plan, dst, src, this_machine());
}

void run(const CopyPlan& plan, std::byte* dst, const std::byte* src, const Machine& machine) {
  if (plan.conversion) {
    run_converting(plan, dst, src, machine);
    return;
  }
  const Route route = choose_route(plan, machine);
  if (route == Route::Loops) {
    run_loops(plan, dst, src);
  } else if (plan.axes.empty() && plan.run < machine.task_bytes) {
    machine.kernels->copy(dst + plan.dst_offset, src + plan.src_offset, plan.run);
  } else {
    run_part(plan, dst, src, machine, route,
             {wants_streaming(plan, machine), !sides_interleave(plan, dst, src)});
  }
}

std::string describe(const CopyPlan& plan) { return describe(plan, this_machine()); }

std::string describe(const CopyPlan& plan, const Machine& machine) {
  if (plan.conversion) return concat("converting loops, ", machine.kernels->name);
  const Route route = choose_route(plan, machine);
  if (route == Route::Loops) return plan.axes.empty() ? "memcpy" : "plain loops";

  const char* method = "contiguous runs";
  bool streams = wants_streaming(plan, machine);
  std::int64_t units = plan.bytes();
  if (route == Route::Tiles) {
    const Tiling tiling = cut_into_tiles(plan, machine.tile_bytes);
    const TiledCopy tiles(tiling, machine, {.stream = streams, .read_gaps = true});
    method = tiles.name();
    streams = tiles.streams();
    units = index_count(tiling.grid);
  }
  const std::int64_t threads = WorkSplit(plan, units, machine).threads();
  return concat(method, ", ", machine.kernels->name, streams ? ", streaming stores, " : ", ",
                threads, threads == 1 ? " thread" : " threads");
}

}  // namespace devferry::detail::hostcopy

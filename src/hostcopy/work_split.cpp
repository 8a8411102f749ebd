#include "hostcopy/work_split.hpp"

#include <algorithm>
#include <vector>

#include "support/arithmetic.hpp"
#include "threads/thread_pool.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Enough ranges to balance threads that start late or run at different speeds.
constexpr std::int64_t kRangesPerThread = 32;
constexpr std::int64_t kRangesPerTask = 2;

}  // namespace

std::optional<UnitRange> Worker::take() {
  for (; emptied_ < std::ssize(shares_); ++emptied_) {
    Share& share = shares_[static_cast<std::size_t>(index_ + emptied_) % shares_.size()];
    const std::int64_t first = share.next.fetch_add(step_, std::memory_order_relaxed);
    if (first < share.end) return UnitRange{first, std::min(first + step_, share.end)};
  }
  return std::nullopt;
}

WorkSplit::WorkSplit(std::int64_t units, std::int64_t tasks) : units_(units), step_(units) {
  tasks = std::min(tasks, units);
  if (tasks > 1) threads_ = std::min<std::int64_t>(thread_count(), tasks);
  if (threads_ > 1) {
    step_ = ceil_div(units, std::min(tasks * kRangesPerTask, threads_ * kRangesPerThread));
  }
}

void WorkSplit::run(FunctionRef<void(Worker&)> work) const {
  if (threads_ == 1) {
    Share all{0, units_};
    Worker worker({&all, 1}, 0, step_);
    work(worker);
    return;
  }
  std::vector<Share> shares(static_cast<std::size_t>(threads_));
  const std::int64_t each = ceil_div(units_, threads_);
  std::int64_t first = 0;
  for (Share& share : shares) {
    share.next.store(first, std::memory_order_relaxed);
    share.end = first = std::min(first + each, units_);
  }
  parallel_for(threads_, [&](std::int64_t thread) {
    Worker worker(shares, thread, step_);
    work(worker);
  });
}

}  // namespace devferry::detail::hostcopy

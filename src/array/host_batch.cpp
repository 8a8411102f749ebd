#include "array/host_batch.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <utility>

#include "hostcopy/hostcopy.hpp"
#include "support/arithmetic.hpp"
#include "threads/thread_pool.hpp"

namespace devferry::detail {
namespace {

constexpr std::int64_t kMaxMemcpy = 4 * kKiB;
constexpr std::int64_t kLargeCopy = 4 * kMiB;

// Costs are in bytes of a contiguous copy that would take as long.
constexpr std::int64_t kCostOfCopy = 256;
constexpr std::int64_t kCostOfRun = 64;
constexpr std::int64_t kCostOfTask = 128 * kKiB;
/// Fewer tasks take less time than waking a thread does.
constexpr std::int64_t kTasksPerThread = 4;

std::int64_t cost_of(const CopyPlan& plan) {
  if (plan.is_linear()) return kCostOfCopy + plan.run;
  const std::int64_t runs = plan.bytes() / plan.run;
  const std::int64_t span = std::max(plan.dst_span().size(), plan.src_span().size());
  return kCostOfCopy +
         std::max({plan.bytes(), plan.src_bytes(), std::min(runs * kCostOfRun, span)});
}

}  // namespace

void HostBatch::add(const CopyPlan& plan, std::byte* dst, const std::byte* src) {
  Copy copy{.dst = reinterpret_cast<std::uintptr_t>(dst),
            .src = reinterpret_cast<std::uintptr_t>(src),
            .writes_staging = dst == nullptr,
            .reads_staging = src == nullptr};
  if (plan.is_linear() && plan.run <= kMaxMemcpy) {
    copy.dst += plan.dst_offset;
    copy.src += plan.src_offset;
    copy.nbytes = static_cast<std::uint16_t>(plan.run);
  } else {
    copy.plan = static_cast<std::uint32_t>(plans_.size());
    plans_.push_back(plan);
    if (plan.is_linear() && dst != nullptr && src != nullptr) linear_bytes_ += plan.run;
  }
  const std::int64_t cost = cost_of(plan);
  if (cost >= kLargeCopy) {
    large_.push_back(copy);
    return;
  }
  if (last_task_cost_ >= kCostOfTask) {
    task_ends_.push_back(small_.size());
    total_cost_ += std::exchange(last_task_cost_, 0);
  }
  last_task_cost_ += cost;
  small_.push_back(copy);
}

std::int64_t HostBatch::threads() const {
  const std::int64_t wanted =
      std::min(std::ssize(task_ends_) + 1,
               (total_cost_ + last_task_cost_) / (kCostOfTask * kTasksPerThread));
  return wanted <= 1 ? 1 : std::min<std::int64_t>(wanted, thread_count());
}

inline void HostBatch::run(const Copy& copy, std::byte* staging, Copier linear) const {
  const auto base = reinterpret_cast<std::uintptr_t>(staging);
  auto* dst = reinterpret_cast<std::byte*>(copy.dst + (copy.writes_staging ? base : 0));
  const auto* src = reinterpret_cast<std::byte*>(copy.src + (copy.reads_staging ? base : 0));
  if (copy.nbytes > 0) {
    std::memcpy(dst, src, copy.nbytes);
  } else if (plans_[copy.plan].is_linear()) {
    linear(plans_[copy.plan], dst, src);
  } else {
    hostcopy::run(plans_[copy.plan], dst, src);
  }
}

void HostBatch::run(std::byte* staging) const {
  const std::int64_t thread_total = threads();
  const bool streams = linear_bytes_ > 0 && hostcopy::outgrows_cache(linear_bytes_);
  const Copier plain = hostcopy::run;
  const Copier for_small = streams ? hostcopy::stream_piece : plain;
  for (const Copy& copy : large_)
    run(copy, staging, streams ? hostcopy::stream_large_piece : plain);
  if (thread_total == 1) {
    for (const Copy& copy : small_) run(copy, staging, for_small);
    return;
  }

  // Each thread starts on a share of its own, which a repeated run finds in that core's cache, and
  // then helps with the others' shares.
  struct alignas(64) Share {
    std::atomic<std::int64_t> taken = 0;
    std::exception_ptr failure;
  };
  std::vector<Share> shares(thread_total);
  const std::int64_t tasks = std::ssize(task_ends_) + 1;
  const auto work_on = [&](std::int64_t share) {
    const std::int64_t first = share * tasks / thread_total;
    const std::int64_t last = (share + 1) * tasks / thread_total;
    for (std::int64_t task = first + shares[share].taken++; task < last;
         task = first + shares[share].taken++) {
      const std::size_t end = task + 1 < tasks ? task_ends_[task] : small_.size();
      for (std::size_t i = task > 0 ? task_ends_[task - 1] : 0; i < end; ++i)
        run(small_[i], staging, for_small);
    }
  };
  parallel_for(thread_total, [&](std::int64_t thread) {
    try {
      for (std::int64_t i = 0; i < thread_total; ++i) work_on((thread + i) % thread_total);
    } catch (...) {
      shares[thread].failure = std::current_exception();
    }
  });
  for (const Share& share : shares) {
    if (share.failure) std::rethrow_exception(share.failure);
  }
}

}  // namespace devferry::detail

#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "hostcopy/simd/kernels.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail::hostcopy {

/// The units of work from `first` up to, but not including, `last`.
struct UnitRange {
  std::int64_t first;
  std::int64_t last;
};

/// The units of one thread's share that no thread has taken yet.
struct alignas(kLineBytes) Share {
  std::atomic<std::int64_t> next;
  std::int64_t end;
};

/// One thread's source of work. It gives the thread's own share in order, so that prefetches and
/// unfinished cache lines carry over from one range to the next, and then what is left of the
/// other threads' shares.
class Worker {
 public:
  Worker(std::span<Share> shares, std::int64_t index, std::int64_t step)
      : shares_(shares), index_(index), step_(step) {}

  std::int64_t index() const { return index_; }
  std::optional<UnitRange> take();

 private:
  std::span<Share> shares_;
  std::int64_t index_;
  std::int64_t step_;
  std::int64_t emptied_ = 0;
};

/// Divides units of work among threads.
class WorkSplit {
 public:
  /// `tasks` is the number of threads that the work could keep busy.
  WorkSplit(std::int64_t units, std::int64_t tasks);

  std::int64_t threads() const { return threads_; }

  /// Calls `work` once for each of `threads()`. It must take ranges until there are none.
  void run(FunctionRef<void(Worker&)> work) const;

 private:
  std::int64_t units_;
  std::int64_t threads_ = 1;
  std::int64_t step_;
};

}  // namespace devferry::detail::hostcopy

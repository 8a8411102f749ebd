#pragma once

// Orders work by the bytes it touches, across queues, devices and blocking calls.

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <span>

#include "devferry/device.hpp"
#include "runtime/access.hpp"
#include "runtime/backend.hpp"
#include "runtime/hazards.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// What asynchronous work needs besides its accesses.
struct Attachments {
  /// Kept until the work has ended, and released on a caller's thread with no lock held.
  std::shared_ptr<const void> keep_alive = nullptr;
  /// Called once the work has ended, on a caller's thread; it throws to mark the work as failed. It
  /// runs under a lock, so it may only look at host memory.
  std::function<void()> check = nullptr;
};

/// The first failure in a queue that `Queue::synchronize` has not yet reported.
struct FailureLog;

/// One piece of asynchronous work. It is enrolled, then published with its fence, and once that is
/// reached, settled: its outcome is recorded and its operands are released. Nothing settles by
/// itself, so no operand is ever released on a driver's or worker's thread.
class Task : public std::enable_shared_from_this<Task> {
 public:
  static std::shared_ptr<FailureLog> make_log();

  /// Gives the logged failure, if any, and forgets it. Destinations that the queue's failed work
  /// never touched become readable again, once other queues' work on them has ended.
  static std::exception_ptr take_failure(FailureLog& log);

  /// `log` stands for the queue.
  Task(Device device, std::shared_ptr<FailureLog> log, Accesses accesses, Attachments attachments);

  /// Only before `enroll`.
  const Accesses& accesses() const { return accesses_; }

  /// Makes the task visible to later work. It comes after `predecessors`, to which this adds the
  /// tasks that it conflicts with. `publish` must follow.
  void enroll(Tasks& predecessors);

  /// Takes on more work behind its own, if that needs no wait for another queue and nothing has
  /// depended on the task yet. Only for the newest task of a queue. `publish` must follow if true.
  bool extend(const Accesses& accesses, const void* keep_alive);

  /// `fence` is null if nothing was enqueued.
  void publish(std::shared_ptr<Fence> fence);

  /// The queue will report `failure`. Any thread may call this before the fence is reached.
  void fail(std::exception_ptr failure, bool may_have_written = true);

  /// The latest work that the task took on has not been enqueued and never will be, and its caller
  /// is told so at once. Before `publish`.
  void refuse(std::exception_ptr refusal);

  /// Waits for `publish`. Null if there is nothing to wait for.
  const std::shared_ptr<Fence>& fence() const;

  bool shares_queue_with(const Task& other) const { return log_ == other.log_; }
  bool is_settled() const { return settled_.load(); }

  /// False in a forked child, if its driver is the parent's.
  bool is_usable() const;

  /// Blocks until the fence is reached, without settling.
  void await();

  /// Settles the task if it has ended.
  bool poll();

  /// Blocks until the task has ended, and settles it.
  void finish();

  /// The same, but throws what the interruption check throws. The task then goes on.
  void finish_unless_interrupted();

  /// After settling: the logged failure, if it was this task's or an earlier one's. It stays in the
  /// log, but otherwise this counts as `take_failure` does.
  std::exception_ptr unreported_failure() const;

 private:
  bool reach_fence(bool blocking);
  void settle();
  void conclude();

  const Device device_;
  const std::shared_ptr<FailureLog> log_;
  std::shared_ptr<Fence> fence_;
  std::atomic<bool> published_{false};
  std::atomic<bool> ended_{false};
  /// Someone relies on its fence, so it can no longer be extended. Set under the lock.
  mutable std::atomic<bool> sealed_{false};
  std::atomic<bool> settled_{false};

  // Guarded by the one lock of all tasks.
  Accesses accesses_;
  Attachments attachments_;
  Tasks predecessors_;
  std::size_t first_new_access_ = 0;  ///< Where those of the latest work start.
  std::exception_ptr refusal_;
  std::exception_ptr failure_;
  bool may_have_written_ = false;  ///< Before `failure_`.
  std::exception_ptr queue_failure_;
};

/// Whether these bytes conflict with no pending work and have no failed write, so that a blocking
/// call that cannot fail halfway may skip `run_blocking`. In an idle process it costs two loads.
bool is_unhindered(const Footprint& footprint);

/// Runs `work` on this thread, after the tasks that it conflicts with. Throws first if it would
/// read what a failed write left behind.
void run_blocking(std::span<const Access> accesses, FunctionRef<void(Writing&)> work);

/// Waits for the tasks that `footprint` conflicts with.
void finish_conflicts(const Footprint& footprint);

/// Settles those of them that have ended, without waiting.
void settle_ended_conflicts(const Footprint& footprint);

/// Waits until someone outside devferry may make `access`. If they will make it on the stream
/// `consumer`, that waits in place of the caller where it can.
void prepare_export(const Access& access, Stream* consumer = nullptr);

}  // namespace devferry::detail

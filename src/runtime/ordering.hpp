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
#include "runtime/foreign_work.hpp"
#include "runtime/hazards.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// What asynchronous work needs besides its accesses.
struct Attachments {
  /// Kept until the work has ended, and released on a caller's thread with no lock held.
  std::shared_ptr<const void> keep_alive = nullptr;
  /// Called on a caller's thread once the work has ended. It throws to mark the work as failed. It
  /// runs under a lock, so it may only read host memory.
  std::function<void()> check = nullptr;
};

/// Holds the first failure in a queue that `Queue::synchronize` has not yet reported.
struct FailureLog;

/// One piece of asynchronous work. A task goes through three steps. It is enrolled, which makes it
/// visible to later work. It is then published, which gives it its fence. Once the fence is reached
/// it is settled, which records its outcome and releases its operands. Only callers' threads settle
/// tasks, so no operand is ever released on a driver or worker thread.
class Task : public std::enable_shared_from_this<Task> {
 public:
  static std::shared_ptr<FailureLog> make_log();

  /// Returns the logged failure, if any, and clears the log. Destinations that the queue's failed
  /// work never wrote to become readable again, once other queues' work on them has ended.
  static std::exception_ptr take_failure(FailureLog& log);

  /// `log` is the queue's failure log, which also identifies the queue.
  Task(Device device, std::shared_ptr<FailureLog> log, Accesses accesses, Attachments attachments);

  /// May only be called before `enroll`.
  const Accesses& accesses() const { return accesses_; }

  /// Makes the task visible to later work. Appends the tasks that it conflicts with to
  /// `predecessors`, and orders it after all of those. The caller must then call `publish`.
  void enroll(Tasks& predecessors);

  /// Tries to append more work to this task. That is possible if the new work need not wait for
  /// another queue and nothing depends on the task yet. The task must be the newest in its queue.
  /// If this returns true, the caller must then call `publish`.
  bool extend(const Accesses& accesses, const void* keep_alive);

  /// Sets the task's fence, which is null if nothing was enqueued.
  void publish(std::shared_ptr<Fence> fence);

  /// Records `failure` for the queue to report. Any thread may call this before the fence is
  /// reached.
  void fail(std::exception_ptr failure, bool may_have_written = true);

  /// Records that the work most recently added to the task was not enqueued and never will be. Its
  /// caller gets the error at once. Must be called before `publish`.
  void refuse(std::exception_ptr refusal);

  /// Waits for `publish`, then returns the fence, or null if there is nothing to wait for.
  const std::shared_ptr<Fence>& fence() const;

  /// Like `fence`, but an exception from the interruption check ends the wait.
  const std::shared_ptr<Fence>& fence_unless_interrupted() const;

  bool is_published() const { return published_.load(); }
  bool shares_queue_with(const Task& other) const { return log_ == other.log_; }
  bool is_settled() const { return settled_.load(); }

  /// False in a forked child if the parent had opened the task's driver.
  bool is_usable() const;

  /// Blocks until the fence is reached, without settling.
  void await();

  /// Settles the task if it has ended, and returns whether it has.
  bool poll();

  /// Blocks until the task has ended, and settles it.
  void finish();

  /// Like `finish`, but an exception from the interruption check ends the wait. The task keeps
  /// running.
  void finish_unless_interrupted();

  /// For a settled task, returns the logged failure if it came from this task or an earlier one.
  /// This has the same effects as `take_failure`, except that the failure stays in the log.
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
  /// True once something depends on the task's fence, after which the task cannot be extended. Set
  /// under the lock.
  mutable std::atomic<bool> sealed_{false};
  std::atomic<bool> settled_{false};

  // The rest is guarded by the mutex that all tasks share.
  Accesses accesses_;
  Attachments attachments_;
  Tasks predecessors_;
  /// Index of the first access of the most recently added work.
  std::size_t first_new_access_ = 0;
  std::exception_ptr refusal_;
  std::exception_ptr failure_;
  /// Whether the work may have written before `failure_` occurred.
  bool may_have_written_ = false;
  std::exception_ptr queue_failure_;
};

/// Whether these bytes have no conflicting task and no damage. If so, and unless
/// `may_have_foreign_work`, a blocking call that cannot fail halfway may skip `run_blocking`. In an
/// idle process this costs two atomic loads.
bool is_ready(const Footprint& footprint);

/// Waits for the tasks that conflict with `accesses`, and for other libraries' work on them, then
/// runs `work` on this thread. Throws without running it if it would read bytes that a failed write
/// damaged.
void run_blocking(std::span<const Access> accesses, FunctionRef<void(Writing&)> work);

/// Waits for the tasks that `footprint` conflicts with.
void finish_conflicts(const Footprint& footprint);

/// Settles the tasks that `footprint` conflicts with and that have already ended. Does not wait.
void settle_ended_conflicts(const Footprint& footprint);

/// Waits until code outside devferry can safely perform `access`.
void prepare_export(const Access& access, Use use = Use::HostExport);

/// Who waits for devferry's own pending work, in an export to other streams.
enum class OwnWork : std::uint8_t { StreamsWait, CallerWaits };

/// Like the overload above, for code that will use one of `consumers`. Those streams wait instead
/// of the caller where possible.
void prepare_export(const Access& access, const Streams& consumers, OwnWork own_work);

}  // namespace devferry::detail

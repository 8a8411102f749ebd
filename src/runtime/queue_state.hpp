#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "devferry/queue.hpp"
#include "runtime/backend.hpp"
#include "runtime/ordering.hpp"
#include "runtime/worker.hpp"
#include "support/fork.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// A function that enqueues work on a stream. It must not release a buffer.
using Commands = FunctionRef<void(Stream&, Writing&)>;

/// `Commands` that may be called later, on another thread. They must not own a buffer.
using StoredCommands = std::function<void(Stream&, Writing&)>;

/// Work for the host. It may block and borrow any device's streams, but not call `run_blocking`.
using Job = std::function<void(Writing&)>;

/// Whether commands hold up the thread that calls them.
enum class Blocking : std::uint8_t {
  Never,
  InTheDriver,  ///< As a transfer of pageable memory may.
  ForAJob,      ///< They take locks of their own, so only a feeder may call them.
};

/// The state behind a `Queue` handle.
///
/// Most work goes into the stream on the caller's thread. But a stream without `Stream::call` can
/// neither run a job nor wait for another back end. Such work is deferred to the queue's feeder, a
/// thread that waits or runs the job, and then feeds the stream. Later work is deferred too, until
/// the feeder has caught up. The stream is never made to wait for the feeder, because a GPU's
/// streams share hardware queues, so that wait could block the job's own transfers for ever.
///
/// Other libraries cannot see work that is still with the feeder. If one shares the stream or an
/// operand, the call therefore waits until its work is in the stream.
class QueueState {
 public:
  enum class Sharing : std::uint8_t { Private, WithOtherLibraries };

  /// Creates a queue over a new stream, or over another library's stream that a back end has
  /// wrapped.
  static Queue create(const Device& device, std::shared_ptr<Stream> stream, Sharing sharing);

  QueueState(Device device, std::shared_ptr<Stream> stream, Sharing sharing);
  ~QueueState();
  QueueState(const QueueState&) = delete;
  QueueState& operator=(const QueueState&) = delete;

  const Device& device() const { return device_; }

  /// The vendor's stream, which may not have the queue's latest work yet.
  void* native_handle() const { return stream_->native_handle(); }

  bool is_shared() const { return is_shared_.load(); }

  /// Whether the host's threads should copy the device's memory for this queue. They can if the
  /// device shares the host's memory. But without `Stream::call`, a caller whose stream or operands
  /// are shared would have to wait for them.
  bool copies_on_host() const;

  /// Throws `DeviceError` if another library has put the stream under graph capture.
  void refuse_if_capturing() const;

  /// The vendor's stream, for another library to enqueue on. From now on, the stream has the work
  /// of every call that has returned.
  void* share_stream();

  /// Enqueues work on the stream, ordered after the tasks that it conflicts with.
  void enqueue(Accesses accesses, const StoredCommands& commands,
               Blocking blocking = Blocking::Never);

  /// Like `enqueue`, for a launch of `function`. Consecutive launches of one function are merged
  /// into one task, which saves most of the cost of each. Merged launches fail together and release
  /// their operands together.
  void enqueue_launch(Accesses accesses, const std::shared_ptr<Function>& function,
                      const Launch& launch);

  /// Runs `job` in queue order, on another thread.
  void enqueue_job(Accesses accesses, Job job);

  /// Device memory of `nbytes` or more, for work that is done with it by the end of its task. All
  /// pending tasks share one block, so that a backlog does not multiply it.
  Buffer scratch(std::int64_t nbytes);

  /// Enqueues an empty task that waits for the queue's earlier work and for `after`.
  std::shared_ptr<Task> enqueue_marker(const std::shared_ptr<Task>& after = nullptr);

  /// Enqueues a task that fails if `check` throws. See `Attachments::check`.
  void enqueue_check(Accesses accesses, std::function<void()> check);

  /// Null if the queue is empty.
  std::shared_ptr<Task> newest_task();

  void synchronize();

  /// Reports a failure as `synchronize` does, but only among the tasks that are known to have
  /// ended.
  void throw_any_failure();

  /// Waits for the enqueued tasks. Any failure is left for `synchronize` to report.
  void finish();

  /// Whether every task has ended. Does not block.
  bool is_idle();

 private:
  /// What a task does. `store` is called only if the work is deferred.
  struct Submission {
    Commands commands;
    FunctionRef<StoredCommands()> store;
    Blocking blocking = Blocking::Never;
  };

  /// What a task waits for, apart from its own queue. The task keeps `tasks` alive.
  struct Prerequisites {
    std::vector<Task*> tasks;
    Fences fences;
  };

  /// The thread that puts work into the stream. A failure there is raised at once on the caller's
  /// thread, but left for `synchronize` on the feeder.
  enum class Thread : std::uint8_t { Caller, Feeder };

  std::shared_ptr<Task> make_task(Accesses accesses, Attachments attachments = {}) const;
  void wait_for_backlog(const Submission& work, const Fences& foreign);
  void submit(const std::shared_ptr<Task>& task, const Submission& work,
              const std::shared_ptr<Task>& after = nullptr);
  void submit(const std::shared_ptr<Task>& task, const StoredCommands& commands,
              const std::shared_ptr<Task>& after = nullptr);
  bool needs_feeder(const Prerequisites& prerequisites) const;
  void defer(const std::shared_ptr<Task>& task, const Submission& work,
             Prerequisites prerequisites);
  std::shared_ptr<Fence> run_and_publish(Task& task, const Prerequisites& prerequisites,
                                         Commands commands, Thread thread);
  std::shared_ptr<Fence> fence_after_failure(const Writing& writing);
  void make_stream_wait_for(Task& earlier);
  void make_stream_wait_for(const std::shared_ptr<Fence>& fence);
  void retire_ended_tasks();

  const Device device_;
  const std::shared_ptr<Stream> stream_;
  const std::shared_ptr<FailureLog> log_ = Task::make_log();
  std::atomic<bool> is_shared_;
  Mutex stream_mutex_;
  Mutex tasks_mutex_;
  std::deque<std::shared_ptr<Task>> tasks_;
  std::weak_ptr<Memory> scratch_;  ///< Guarded by `tasks_mutex_`.
  /// The number of deferred tasks. Unless it is 0, only the feeder may use the stream.
  std::atomic<std::int64_t> deferred_ = 0;
  Worker feeder_;  // Last, so that its thread ends before the other members do.
};

/// Waits for every queue, which frees the buffers that only pending work was keeping alive.
void finish_all_queues();

/// Frees the buffers that only ended work was keeping alive, on any queue. Does not wait.
void release_ended_work();

}  // namespace devferry::detail

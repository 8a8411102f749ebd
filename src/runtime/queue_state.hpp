#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "devferry/queue.hpp"
#include "runtime/backend.hpp"
#include "runtime/ordering.hpp"
#include "support/fork.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// A function that enqueues work on a stream. It must not block or release a buffer.
using Commands = FunctionRef<void(Stream&, Writing&)>;

/// Work for the host. It may block and borrow any device's streams, but not call `run_blocking`.
using Job = std::function<void(Writing&)>;

/// The state behind a `Queue` handle.
class QueueState {
 public:
  /// Creates a queue over a new stream, or over another library's stream that a back end has
  /// wrapped.
  static Queue create(const Device& device, std::unique_ptr<Stream> stream);

  QueueState(Device device, std::unique_ptr<Stream> stream);
  ~QueueState();
  QueueState(const QueueState&) = delete;
  QueueState& operator=(const QueueState&) = delete;

  const Device& device() const { return device_; }
  void* native_handle() const { return stream_->native_handle(); }

  /// Calls `commands` now to enqueue work on the stream, ordered after the tasks that it conflicts
  /// with.
  void enqueue(Accesses accesses, Commands commands);

  /// Like `enqueue`, for a launch of `function`. Consecutive launches of one function are merged
  /// into one task, which saves most of the cost of each. Merged launches fail together and release
  /// their operands together.
  void enqueue_launch(Accesses accesses, Commands commands,
                      const std::shared_ptr<Function>& function);

  /// Runs `job` in queue order. If the stream cannot run host calls, this waits for the queue and
  /// runs the job before returning.
  void enqueue_job(Accesses accesses, Job job);

  /// Enqueues an empty task that waits for the queue's earlier work and for `after`.
  std::shared_ptr<Task> enqueue_marker(const std::shared_ptr<Task>& after = nullptr);

  /// Enqueues a task that fails if `check` throws. See `Attachments::check`.
  void enqueue_check(Accesses accesses, std::function<void()> check);

  void synchronize();

  /// Waits for the enqueued tasks. Any failure is left for `synchronize` to report.
  void finish();

  /// Whether every task has ended. Does not block.
  bool is_idle();

 private:
  std::shared_ptr<Task> make_task(Accesses accesses, Attachments attachments = {}) const;
  void submit(const std::shared_ptr<Task>& task, Commands commands,
              const std::shared_ptr<Task>& after = nullptr);
  std::shared_ptr<Fence> run_and_publish(Task& task, const Tasks& predecessors, Commands commands);
  std::shared_ptr<Fence> fence_after_failure(const Writing& writing);
  void make_stream_wait_for(const std::shared_ptr<Task>& earlier);
  void retire_ended_tasks();
  std::shared_ptr<Task> newest_task();

  const Device device_;
  std::unique_ptr<Stream> stream_;
  const std::shared_ptr<FailureLog> log_ = Task::make_log();
  Mutex stream_mutex_;
  Mutex tasks_mutex_;
  std::deque<std::shared_ptr<Task>> tasks_;
};

/// Waits for every queue, which frees the buffers that only pending work was keeping alive.
void finish_all_queues();

/// Runs `job` after the work that it conflicts with: on this thread if there is no queue, and
/// otherwise through `QueueState::enqueue_job`.
void run_job(const std::optional<Queue>& queue, Accesses accesses, Job job);

/// Runs `commands` on a stream of `device`, in order with `queue`, which may belong to another
/// device. Without a queue, this waits for the commands. `commands` may be stored and called later.
void run_on_device(const Device& device, const std::optional<Queue>& queue, Accesses accesses,
                   std::function<void(Stream&, Writing&)> commands);

/// Enqueues `transfer` on `stream`, and calls `writing.begin()` if the transfer may write anything.
void enqueue_transfer(Stream& stream, const Transfer& transfer, Writing& writing);

/// Puts `commands` on a stream borrowed from `device`, and waits for them.
void run_on_borrowed_stream(DeviceState& device, Commands commands, Writing& writing);

}  // namespace devferry::detail

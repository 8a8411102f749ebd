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

/// What a `Queue` handle points to.
class QueueState {
 public:
  /// A queue over a new stream, or over someone else's that a back end has wrapped.
  static Queue create(const Device& device, std::unique_ptr<Stream> stream);

  QueueState(Device device, std::unique_ptr<Stream> stream);
  ~QueueState();
  QueueState(const QueueState&) = delete;
  QueueState& operator=(const QueueState&) = delete;

  const Device& device() const { return device_; }
  void* native_handle() const { return stream_->native_handle(); }

  /// Has `commands` put work on the stream, now, behind the tasks that it conflicts with and
  /// `after`. They must not block or drop a buffer.
  std::shared_ptr<Task> enqueue(Accesses accesses, FunctionRef<void(Stream&)> commands,
                                Attachments attachments = {},
                                const std::shared_ptr<Task>& after = nullptr);

  /// The same for a launch of `function`. A run of launches of one function becomes one task, which
  /// saves most of the cost of each; they then fail, and release their operands, together.
  void enqueue_launch(Accesses accesses, FunctionRef<void(Stream&)> commands,
                      const std::shared_ptr<Function>& function);

  /// Runs `job` in queue order. It may block and use any device's lanes, but not `run_blocking`.
  /// Where the stream cannot call the host, this waits for the queue and runs it before returning.
  void enqueue_job(Accesses accesses, std::function<void()> job);

  void synchronize();

  /// Waits for the enqueued tasks. A failure stays for `synchronize` to report.
  void finish();

  /// Whether every task has ended. Does not block.
  bool is_idle();

 private:
  std::shared_ptr<Task> submit(std::shared_ptr<Task> task, FunctionRef<void(Stream&)> commands,
                               const std::shared_ptr<Task>& after);
  void run_and_publish(Task& task, FunctionRef<void(Stream&)> commands);
  void hold_back_until(const std::shared_ptr<Task>& earlier);
  void retire_ended_tasks();
  std::shared_ptr<Task> newest_task();

  const Device device_;
  std::unique_ptr<Stream> stream_;
  const std::shared_ptr<FailureLog> log_ = Task::make_log();
  Mutex stream_mutex_;
  Mutex tasks_mutex_;
  std::deque<std::shared_ptr<Task>> tasks_;
};

/// Waits for every queue, which releases the buffers that only their work was keeping.
void finish_all_queues();

/// Runs `job` after the work that it conflicts with: now, or as `QueueState::enqueue_job` does.
void run_job(const std::optional<Queue>& queue, Accesses accesses, std::function<void()> job);

/// Puts `commands` on a stream of `device`, in order with `queue`, which may be another device's.
/// Without a queue it waits for them. `commands` may be kept and called later.
void run_on_device(const Device& device, const std::optional<Queue>& queue, Accesses accesses,
                   std::function<void(Stream&)> commands);

}  // namespace devferry::detail

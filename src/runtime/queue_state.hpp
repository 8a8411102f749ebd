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

/// Puts work on a stream. It must not block or drop a buffer.
using Commands = FunctionRef<void(Stream&, Writing&)>;

/// Work for the host. It may block and use any device's borrowed streams, but not `run_blocking`.
using Job = std::function<void(Writing&)>;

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

  /// Has `commands` put work on the stream, now, behind the tasks that it conflicts with.
  void enqueue(Accesses accesses, Commands commands);

  /// The same for a launch of `function`. A run of launches of one function becomes one task, which
  /// saves most of the cost of each; they then fail, and release their operands, together.
  void enqueue_launch(Accesses accesses, Commands commands,
                      const std::shared_ptr<Function>& function);

  /// Runs `job` in queue order. Where the stream cannot call the host, this waits for the queue and
  /// runs it before returning.
  void enqueue_job(Accesses accesses, Job job);

  /// A task that does nothing, behind the work so far and `after`.
  std::shared_ptr<Task> enqueue_marker(const std::shared_ptr<Task>& after = nullptr);

  /// A task that fails if `check` throws, as `Attachments` describes it.
  void enqueue_check(Accesses accesses, std::function<void()> check);

  void synchronize();

  /// Waits for the enqueued tasks. A failure stays for `synchronize` to report.
  void finish();

  /// Whether every task has ended. Does not block.
  bool is_idle();

 private:
  std::shared_ptr<Task> make_task(Accesses accesses, Attachments attachments = {}) const;
  void submit(const std::shared_ptr<Task>& task, Commands commands,
              const std::shared_ptr<Task>& after = nullptr);
  std::shared_ptr<Fence> run_and_publish(Task& task, const Tasks& predecessors, Commands commands);
  std::shared_ptr<Fence> fence_after_failure(const Writing& writing);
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
void run_job(const std::optional<Queue>& queue, Accesses accesses, Job job);

/// Puts `commands` on a stream of `device`, in order with `queue`, which may be another device's.
/// Without a queue it waits for them. `commands` may be kept and called later.
void run_on_device(const Device& device, const std::optional<Queue>& queue, Accesses accesses,
                   std::function<void(Stream&, Writing&)> commands);

/// Puts `transfer` on `stream`, and notes in `writing` if that may write anything.
void enqueue_transfer(Stream& stream, const Transfer& transfer, Writing& writing);

/// Puts `commands` on a stream borrowed from `device`, and waits for them.
void run_on_borrowed_stream(DeviceState& device, Commands commands, Writing& writing);

}  // namespace devferry::detail

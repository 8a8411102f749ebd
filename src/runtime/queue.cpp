#include "devferry/queue.hpp"

#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/exporter.hpp"
#include "runtime/queue_state.hpp"

namespace devferry {
namespace detail {
namespace {

struct LiveQueues {
  Mutex mutex;
  std::vector<std::weak_ptr<QueueState>> all;
  std::size_t next_sweep = 0;
};

LiveQueues& live_queues() {
  static LiveQueues& instance = *new LiveQueues;
  return instance;
}

/// The operands that have exporters. This keeps them alive, because another thread may settle their
/// task as soon as it is published.
class ExportedOperands {
 public:
  explicit ExportedOperands(const Accesses& accesses) {
    for (const Access& access : accesses) {
      if (!access.memory->exporters.empty()) all_.push_back(access.memory);
    }
  }

  void make_exporters_wait(const std::shared_ptr<Fence>& fence) const {
    for (const std::shared_ptr<Memory>& memory : all_) {
      for (const auto& exporter : memory->exporters) exporter->follow(fence);
    }
  }

 private:
  std::vector<std::shared_ptr<Memory>> all_;
};

constexpr auto kNoCommands = [](Stream& /*stream*/, Writing& /*writing*/) {};

}  // namespace

Queue QueueState::create(const Device& device, std::unique_ptr<Stream> stream) {
  auto state = std::make_shared<QueueState>(device, std::move(stream));
  LiveQueues& live = live_queues();
  const std::scoped_lock lock(live.mutex);
  if (live.all.size() >= live.next_sweep) {
    std::erase_if(live.all, [](const auto& queue) { return queue.expired(); });
    live.next_sweep = (2 * live.all.size()) + 16;
  }
  live.all.push_back(state);
  return Queue(std::move(state));
}

QueueState::QueueState(Device device, std::unique_ptr<Stream> stream)
    : device_(std::move(device)), stream_(std::move(stream)) {}

QueueState::~QueueState() { finish(); }

void QueueState::enqueue(Accesses accesses, Commands commands) {
  submit(make_task(std::move(accesses)), commands);
}

void QueueState::enqueue_launch(Accesses accesses, Commands commands,
                                const std::shared_ptr<Function>& function) {
  device_.state().check_usable();
  const ExportedOperands exported(accesses);
  std::shared_ptr<Task> newest;  // Destroyed after the locks are released.
  std::shared_ptr<Fence> fence;
  {
    const std::scoped_lock lock(stream_mutex_);
    newest = newest_task();
    if (newest && newest->extend(accesses, function.get())) {
      fence = run_and_publish(*newest, {}, commands);
    }
  }
  if (fence) {
    exported.make_exporters_wait(fence);
  } else {
    submit(make_task(std::move(accesses), {.keep_alive = function}), commands);
  }
}

void QueueState::enqueue_job(Accesses accesses, Job job) {
  device_.state().check_usable();
  if (!stream_->can_call()) {
    enqueue_marker()->finish_unless_interrupted();
    run_blocking(accesses, job);
    return;
  }
  // The task owns the job, so that what the job captured is not released on the stream's thread.
  const auto kept = std::make_shared<Job>(std::move(job));
  const std::shared_ptr<Task> task = make_task(std::move(accesses), {kept});
  const auto call = [job = kept.get(), task = task.get()] {
    Writing writing;
    try {
      (*job)(writing);
    } catch (const std::exception&) {
      task->fail(std::current_exception(), writing.has_begun());
    }
  };
  submit(task, [&](Stream& stream, Writing&) { stream.call(call); });
}

std::shared_ptr<Task> QueueState::enqueue_marker(const std::shared_ptr<Task>& after) {
  std::shared_ptr<Task> task = make_task({});
  submit(task, kNoCommands, after);
  return task;
}

void QueueState::enqueue_check(Accesses accesses, std::function<void()> check) {
  submit(make_task(std::move(accesses), {.check = std::move(check)}), kNoCommands);
}

std::shared_ptr<Task> QueueState::make_task(Accesses accesses, Attachments attachments) const {
  device_.state().check_usable();
  for (const Access& access : accesses) access.memory->device.state().check_usable();
  return std::make_shared<Task>(device_, log_, std::move(accesses), std::move(attachments));
}

void QueueState::submit(const std::shared_ptr<Task>& task, Commands commands,
                        const std::shared_ptr<Task>& after) {
  retire_ended_tasks();
  const ExportedOperands exported(task->accesses());
  Tasks predecessors;
  if (after) predecessors.push_back(after);
  std::shared_ptr<Fence> fence;
  {
    const std::scoped_lock lock(stream_mutex_);
    {
      const std::scoped_lock tasks_lock(tasks_mutex_);
      if (!tasks_.empty()) predecessors.push_back(tasks_.back());
      task->enroll(predecessors);
      tasks_.push_back(task);
    }
    fence = run_and_publish(*task, predecessors, commands);
  }
  exported.make_exporters_wait(fence);
}

std::shared_ptr<Fence> QueueState::run_and_publish(Task& task, const Tasks& predecessors,
                                                   Commands commands) {
  Writing writing;
  auto awaited = predecessors.begin();
  try {
    for (; awaited != predecessors.end(); ++awaited) {
      if (!(*awaited)->shares_queue_with(task)) make_stream_wait_for(*awaited);
    }
    commands(*stream_, writing);
    writing.begin();
    std::shared_ptr<Fence> fence = stream_->record();
    task.publish(fence);
    return fence;
  } catch (...) {
    // Later work will wait only for this task, so wait here for its remaining predecessors.
    for (; awaited != predecessors.end(); ++awaited) {
      if (!(*awaited)->shares_queue_with(task)) (*awaited)->await();
    }
    if (writing.has_begun()) {
      task.fail(std::current_exception());
    } else {
      task.refuse(std::current_exception());
    }
    task.publish(fence_after_failure(writing));
    throw;
  }
}

// Returns the fence to publish after a failure, or null if it synchronized the stream instead. It
// must synchronize after a partial write, because exporters are not made to wait for failed work.
// Errors here are ignored, since the first failure is more informative.
std::shared_ptr<Fence> QueueState::fence_after_failure(const Writing& writing) {
  try {
    if (!writing.has_begun()) return stream_->record();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  try {
    stream_->synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return nullptr;
}

void QueueState::make_stream_wait_for(const std::shared_ptr<Task>& earlier) {
  if (earlier->is_settled()) return;
  const std::shared_ptr<Fence>& fence = earlier->fence();
  if (!fence || (earlier->is_usable() && stream_->wait(fence))) return;
  if (stream_->can_call()) {
    // The waiting task keeps `earlier` alive, as one of its predecessors.
    stream_->call([task = earlier.get()] { task->await(); });
  } else {
    earlier->await();
  }
}

void QueueState::retire_ended_tasks() {
  while (true) {
    std::shared_ptr<Task> oldest;
    {
      const std::scoped_lock lock(tasks_mutex_);
      while (!tasks_.empty() && tasks_.front()->is_settled()) tasks_.pop_front();
      if (tasks_.empty()) return;
      oldest = tasks_.front();
    }
    if (!oldest->poll()) return;
  }
}

bool QueueState::is_idle() {
  retire_ended_tasks();
  const std::scoped_lock lock(tasks_mutex_);
  return tasks_.empty();
}

std::shared_ptr<Task> QueueState::newest_task() {
  const std::scoped_lock lock(tasks_mutex_);
  return tasks_.empty() ? nullptr : tasks_.back();
}

void QueueState::finish() {
  if (const std::shared_ptr<Task> newest = newest_task()) newest->finish();
  retire_ended_tasks();
}

void QueueState::synchronize() {
  device_.state().check_usable();
  // Other libraries that know the stream's handle may have enqueued their own work on it.
  if (native_handle() != nullptr) enqueue_marker();
  if (const std::shared_ptr<Task> newest = newest_task()) newest->finish_unless_interrupted();
  retire_ended_tasks();
  if (const std::exception_ptr failure = Task::take_failure(*log_)) std::rethrow_exception(failure);
}

void finish_all_queues() {
  std::vector<std::weak_ptr<QueueState>> queues;
  {
    const std::scoped_lock lock(live_queues().mutex);
    queues = live_queues().all;
  }
  for (const std::weak_ptr<QueueState>& queue : queues) {
    if (const std::shared_ptr<QueueState> state = queue.lock()) state->finish();
  }
}

void run_job(const std::optional<Queue>& queue, Accesses accesses, Job job) {
  if (queue) {
    queue->state().enqueue_job(std::move(accesses), std::move(job));
  } else {
    run_blocking(accesses, job);
  }
}

void run_on_device(const Device& device, const std::optional<Queue>& queue, Accesses accesses,
                   std::function<void(Stream&, Writing&)> commands) {
  if (queue && &queue->device().state() == &device.state()) {
    queue->state().enqueue(std::move(accesses), commands);
    return;
  }
  run_job(queue, std::move(accesses), [device, commands = std::move(commands)](Writing& writing) {
    run_on_borrowed_stream(device.state(), commands, writing);
  });
}

void enqueue_transfer(Stream& stream, const Transfer& transfer, Writing& writing) {
  try {
    stream.transfer(transfer);
  } catch (const PartialTransfer&) {
    writing.begin();
    throw;
  }
  writing.begin();
}

void run_on_borrowed_stream(DeviceState& device, Commands commands, Writing& writing) {
  device.with_borrowed_stream([&](BorrowedStream& borrowed) {
    commands(borrowed.stream(), writing);
    writing.begin();
  });
}

}  // namespace detail

bool Event::done() const { return task_->poll(); }

void Event::synchronize() const {
  task_->finish_unless_interrupted();
  if (const std::exception_ptr failure = task_->unreported_failure()) {
    std::rethrow_exception(failure);
  }
}

Queue::Queue(const Device& device)
    : Queue(detail::QueueState::create(device, device.state().context().create_stream())) {}

const Device& Queue::device() const { return state_->device(); }

Event Queue::record() const { return Event(state_->enqueue_marker()); }

void Queue::wait(const Event& event) const { state_->enqueue_marker(event.task_); }

void Queue::synchronize() const { state_->synchronize(); }

}  // namespace devferry

#include "devferry/queue.hpp"

#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/queue_state.hpp"

namespace devferry {
namespace detail {
namespace {

struct LiveQueues {
  Mutex mutex;
  std::vector<std::weak_ptr<QueueState>> all;
};

LiveQueues& live_queues() {
  static LiveQueues& instance = *new LiveQueues;
  return instance;
}

/// The operands whose exporters need more than their streams held back. Keeps them alive, since
/// another thread may settle the task as soon as it is published.
class Exporters {
 public:
  explicit Exporters(const Accesses& accesses) {
    for (const Access& access : accesses) {
      const Memory& memory = *access.memory;
      if (memory.tell_exporter || memory.exporter_needs_completion) all_.push_back(access.memory);
    }
  }

  bool empty() const { return all_.empty(); }

  void tell_of(Task& task) const {
    for (const std::shared_ptr<Memory>& memory : all_) {
      if (memory->exporter_needs_completion) task.finish();
      if (memory->tell_exporter) (*memory->tell_exporter)();
    }
  }

 private:
  std::vector<std::shared_ptr<Memory>> all_;
};

}  // namespace

Queue QueueState::create(const Device& device, std::unique_ptr<Stream> stream) {
  auto state = std::make_shared<QueueState>(device, std::move(stream));
  const std::scoped_lock lock(live_queues().mutex);
  std::erase_if(live_queues().all, [](const auto& queue) { return queue.expired(); });
  live_queues().all.push_back(state);
  return Queue(std::move(state));
}

QueueState::QueueState(Device device, std::unique_ptr<Stream> stream)
    : device_(std::move(device)), stream_(std::move(stream)) {}

QueueState::~QueueState() { finish(); }

std::shared_ptr<Task> QueueState::enqueue(Accesses accesses, FunctionRef<void(Stream&)> commands,
                                          Attachments attachments,
                                          const std::shared_ptr<Task>& after) {
  for (const Access& access : accesses) access.memory->device.state().check_usable();
  const Exporters exporters(accesses);
  std::shared_ptr<Task> task =
      submit(std::make_shared<Task>(device_, log_, std::move(accesses), std::move(attachments)),
             commands, after);
  exporters.tell_of(*task);
  return task;
}

void QueueState::enqueue_launch(Accesses accesses, FunctionRef<void(Stream&)> commands,
                                const std::shared_ptr<Function>& function) {
  device_.state().check_usable();
  std::shared_ptr<Task> newest;  // Released after the locks.
  if (Exporters(accesses).empty()) {
    const std::scoped_lock lock(stream_mutex_);
    newest = newest_task();
    if (newest && newest->extend(accesses, function.get())) {
      run_and_publish(*newest, commands);
      return;
    }
  }
  enqueue(std::move(accesses), commands, {.keep_alive = function});
}

void QueueState::enqueue_job(Accesses accesses, std::function<void()> job) {
  device_.state().check_usable();
  if (!stream_->can_call()) {
    enqueue({}, [](Stream&) {})->finish_unless_interrupted();
    run_blocking(accesses, job);
    return;
  }
  for (const Access& access : accesses) access.memory->device.state().check_usable();
  const Exporters exporters(accesses);
  // The task owns the job, so that what the job captured is not released on the stream's thread.
  const auto kept = std::make_shared<std::function<void()>>(std::move(job));
  const auto task = std::make_shared<Task>(device_, log_, std::move(accesses), Attachments{kept});
  const auto call = [job = kept.get(), task = task.get()] {
    try {
      (*job)();
    } catch (const std::exception&) {
      task->fail(std::current_exception());
    }
  };
  submit(task, [&](Stream& stream) { stream.call(call); }, nullptr);
  exporters.tell_of(*task);
}

std::shared_ptr<Task> QueueState::submit(std::shared_ptr<Task> task,
                                         FunctionRef<void(Stream&)> commands,
                                         const std::shared_ptr<Task>& after) {
  device_.state().check_usable();
  retire_ended_tasks();
  Tasks predecessors;
  if (after) predecessors.push_back(after);

  const std::scoped_lock lock(stream_mutex_);
  {
    const std::scoped_lock tasks_lock(tasks_mutex_);
    if (!tasks_.empty()) predecessors.push_back(tasks_.back());
    task->enroll(predecessors);
    tasks_.push_back(task);
  }
  run_and_publish(*task, [&](Stream& stream) {
    for (const std::shared_ptr<Task>& earlier : predecessors) {
      if (!earlier->shares_queue_with(*task)) hold_back_until(earlier);
    }
    commands(stream);
  });
  return task;
}

void QueueState::run_and_publish(Task& task, FunctionRef<void(Stream&)> commands) {
  try {
    commands(*stream_);
    std::shared_ptr<Fence> fence = stream_->record();
    task.hold_back_exporters(fence);
    task.publish(std::move(fence));
  } catch (...) {
    // Some commands may be in the stream, and there is no fence to tell when they end.
    try {
      stream_->synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first failure says more.
    }
    task.fail(std::current_exception());
    task.publish(nullptr);
    throw;
  }
}

void QueueState::hold_back_until(const std::shared_ptr<Task>& earlier) {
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
  // Others may have put work of their own on a stream that they know the handle of.
  if (native_handle() != nullptr) enqueue({}, [](Stream&) {});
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

void run_job(const std::optional<Queue>& queue, Accesses accesses, std::function<void()> job) {
  if (queue) {
    queue->state().enqueue_job(std::move(accesses), std::move(job));
  } else {
    run_blocking(accesses, job);
  }
}

void run_on_device(const Device& device, const std::optional<Queue>& queue, Accesses accesses,
                   std::function<void(Stream&)> commands) {
  if (queue && &queue->device().state() == &device.state()) {
    queue->state().enqueue(std::move(accesses), commands);
    return;
  }
  run_job(queue, std::move(accesses), [device, commands = std::move(commands)] {
    device.state().with_lane([&](Lane& lane) { commands(lane.stream()); });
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

Event Queue::record() const {
  return Event(state_->enqueue({}, [](detail::Stream&) {}));
}

void Queue::wait(const Event& event) const {
  state_->enqueue({}, [](detail::Stream&) {}, {}, event.task_);
}

void Queue::synchronize() const { state_->synchronize(); }

}  // namespace devferry

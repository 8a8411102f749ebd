#include "devferry/queue.hpp"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/queue_state.hpp"
#include "runtime/sharers.hpp"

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

void for_each_live_queue(FunctionRef<void(QueueState&)> visit) {
  std::vector<std::weak_ptr<QueueState>> queues;
  {
    const std::scoped_lock lock(live_queues().mutex);
    queues = live_queues().all;
  }
  for (const std::weak_ptr<QueueState>& queue : queues) {
    if (const std::shared_ptr<QueueState> state = queue.lock()) visit(*state);
  }
}

/// A copy of a launch that owns its arguments.
class StoredLaunch {
 public:
  explicit StoredLaunch(const Launch& launch)
      : sizes_(launch), arguments_(launch.arguments.begin(), launch.arguments.end()) {
    values_.reserve(arguments_.size());
    for (Argument& argument : arguments_) {
      argument.value = values_.emplace_back(argument.value.begin(), argument.value.end());
    }
    sizes_.arguments = arguments_;
  }

  const Launch& get() const { return sizes_; }

 private:
  Launch sizes_;
  std::vector<Argument> arguments_;
  std::vector<std::vector<std::byte>> values_;
};

void no_commands(Stream& /*stream*/, Writing& /*writing*/) {}

}  // namespace

Queue QueueState::create(const Device& device, std::shared_ptr<Stream> stream, Sharing sharing) {
  auto state = std::make_shared<QueueState>(device, std::move(stream), sharing);
  LiveQueues& live = live_queues();
  const std::scoped_lock lock(live.mutex);
  if (live.all.size() >= live.next_sweep) {
    std::erase_if(live.all, [](const auto& queue) { return queue.expired(); });
    live.next_sweep = (2 * live.all.size()) + 16;
  }
  live.all.push_back(state);
  return Queue(std::move(state));
}

QueueState::QueueState(Device device, std::shared_ptr<Stream> stream, Sharing sharing)
    : device_(std::move(device)),
      stream_(std::move(stream)),
      is_shared_(sharing == Sharing::WithOtherLibraries) {}

QueueState::~QueueState() { finish(); }

void* QueueState::share_stream() {
  is_shared_ = true;
  if (deferred_.load() > 0) {
    if (const std::shared_ptr<Task> newest = newest_task()) newest->fence_unless_interrupted();
  }
  return native_handle();
}

void QueueState::enqueue(Accesses accesses, const StoredCommands& commands, Blocking blocking) {
  submit(make_task(std::move(accesses)), Submission{commands, [&] { return commands; }, blocking});
}

void QueueState::enqueue_launch(Accesses accesses, const std::shared_ptr<Function>& function,
                                const Launch& launch) {
  device_.state().check_usable();
  const auto commands = [&](Stream& stream, Writing&) { stream.launch(*function, launch); };
  if (std::ranges::none_of(accesses, needs_foreign_ordering)) {
    refuse_if_capturing();
    std::shared_ptr<Task> newest;  // Destroyed after the lock is released.
    const std::scoped_lock lock(stream_mutex_);
    newest = newest_task();
    if (deferred_.load() == 0 && newest && newest->extend(accesses, function.get())) {
      run_and_publish(*newest, {}, commands, Thread::Caller);
      return;
    }
  }
  const auto store = [&]() -> StoredCommands {
    // The task keeps the function alive.
    return [&function = *function, stored = std::make_shared<StoredLaunch>(launch)](
               Stream& stream, Writing&) { stream.launch(function, stored->get()); };
  };
  submit(make_task(std::move(accesses), {.keep_alive = function}), Submission{commands, store});
}

void QueueState::enqueue_job(Accesses accesses, Job job) {
  // The task owns the job, so that what the job captured is not released on the thread that runs
  // it.
  const auto kept = std::make_shared<Job>(std::move(job));
  const std::shared_ptr<Task> task = make_task(std::move(accesses), {kept});
  if (!stream_->can_call()) {
    StoredCommands commands = [job = kept.get()](Stream& stream, Writing& writing) {
      stream.record()->wait();
      (*job)(writing);
    };
    submit(task, Submission{commands, [&] { return commands; }, Blocking::ForAJob});
    return;
  }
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

Buffer QueueState::scratch(std::int64_t nbytes) {
  std::shared_ptr<Memory> memory;  // Destroyed after the lock is released.
  {
    const std::scoped_lock lock(tasks_mutex_);
    memory = scratch_.lock();
  }
  if (memory && memory->nbytes >= nbytes) return Buffer(std::move(memory));
  const auto size = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(nbytes)));
  Buffer fresh = allocate_buffer(device_, size, MemoryKind::Device);
  const std::scoped_lock lock(tasks_mutex_);
  scratch_ = fresh.memory();
  return fresh;
}

std::shared_ptr<Task> QueueState::enqueue_marker(const std::shared_ptr<Task>& after) {
  std::shared_ptr<Task> task = make_task({});
  submit(task, no_commands, after);
  return task;
}

void QueueState::enqueue_check(Accesses accesses, std::function<void()> check) {
  submit(make_task(std::move(accesses), {.check = std::move(check)}), no_commands);
}

std::shared_ptr<Task> QueueState::make_task(Accesses accesses, Attachments attachments) const {
  device_.state().check_usable();
  for (const Access& access : accesses) access.memory->device.state().check_usable();
  return std::make_shared<Task>(device_, log_, std::move(accesses), std::move(attachments));
}

bool QueueState::copies_on_host() const {
  return device_.state().info().shares_host_memory && stream_->can_call();
}

void QueueState::refuse_if_capturing() const {
  if (is_shared() && stream_->is_capturing()) refuse_capture();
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
  throw_any_failure();
}

void QueueState::throw_any_failure() {
  if (const std::exception_ptr failure = Task::take_failure(*log_)) std::rethrow_exception(failure);
}

void finish_all_queues() {
  for_each_live_queue([](QueueState& queue) { queue.finish(); });
}

void release_ended_work() {
  for_each_live_queue([](QueueState& queue) { queue.is_idle(); });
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
    : Queue(detail::QueueState::create(device, device.state().context().create_stream(),
                                       detail::QueueState::Sharing::Private)) {}

const Device& Queue::device() const { return state_->device(); }

Event Queue::record() const { return Event(state_->enqueue_marker()); }

void Queue::wait(const Event& event) const { state_->enqueue_marker(event.task_); }

void Queue::synchronize() const { state_->synchronize(); }

}  // namespace devferry

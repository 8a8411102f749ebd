// The part of `QueueState` that puts a task into the stream, on the caller's thread or the feeder.

#include <algorithm>
#include <exception>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/interruption.hpp"
#include "runtime/queue_state.hpp"

namespace devferry::detail {

void QueueState::submit(const std::shared_ptr<Task>& task, const StoredCommands& commands,
                        const std::shared_ptr<Task>& after) {
  submit(task, Submission{commands, [&] { return commands; }}, after);
}

void QueueState::submit(const std::shared_ptr<Task>& task, const Submission& work,
                        const std::shared_ptr<Task>& after) {
  refuse_if_capturing();
  retire_ended_tasks();
  const ForeignWork foreign(task->accesses(), *stream_);
  Prerequisites prerequisites{{}, foreign.record()};
  Tasks predecessors;
  if (after) predecessors.push_back(after);
  std::shared_ptr<Fence> fence;
  bool is_deferred = false;
  const bool is_watched = is_shared() || foreign.needs_holding_back();
  // A caller that would only wait for the feeder may as well wait in the driver.
  const bool blocks_caller =
      work.blocking == Blocking::ForAJob || (work.blocking == Blocking::InTheDriver && !is_watched);
  if (is_watched) wait_for_backlog(work, prerequisites.fences);
  {
    const std::scoped_lock lock(stream_mutex_);
    {
      const std::scoped_lock tasks_lock(tasks_mutex_);
      if (!tasks_.empty()) predecessors.push_back(tasks_.back());
      task->enroll(predecessors);
      tasks_.push_back(task);
    }
    for (const std::shared_ptr<Task>& earlier : predecessors) {
      if (!earlier->shares_queue_with(*task)) prerequisites.tasks.push_back(earlier.get());
    }
    is_deferred = !stream_->can_call() && (blocks_caller || needs_feeder(prerequisites));
    if (is_deferred) {
      defer(task, work, std::move(prerequisites));
    } else {
      fence = run_and_publish(*task, prerequisites, work.commands, Thread::Caller);
    }
  }
  if (is_deferred && is_watched) fence = task->fence();
  foreign.hold_back(fence);
}

// Once work is enrolled, other libraries must be held back for it, so the wait for the feeder
// cannot be interrupted. This does the long part of that wait beforehand, where it can.
void QueueState::wait_for_backlog(const Submission& work, const Fences& foreign) {
  const bool is_job = work.blocking == Blocking::ForAJob;
  if (!is_job && deferred_.load() == 0) return;
  if (const std::shared_ptr<Task> newest = newest_task()) {
    poll_interruptibly([&] { return is_job ? newest->poll() : newest->is_published(); });
  }
  for (const std::shared_ptr<Fence>& fence : foreign) {
    if (is_job) poll_interruptibly([&] { return fence->done(); });
  }
}

bool QueueState::needs_feeder(const Prerequisites& prerequisites) const {
  const auto needs_host = [&](const std::shared_ptr<Fence>& fence) {
    return fence && !stream_->can_wait(*fence);
  };
  return deferred_.load() > 0 || std::ranges::any_of(prerequisites.fences, needs_host) ||
         std::ranges::any_of(prerequisites.tasks, [&](const Task* earlier) {
           return !earlier->is_settled() && (!earlier->is_published() || !earlier->is_usable() ||
                                             needs_host(earlier->fence()));
         });
}

void QueueState::defer(const std::shared_ptr<Task>& task, const Submission& work,
                       Prerequisites prerequisites) {
  const auto stored = std::make_shared<const Prerequisites>(std::move(prerequisites));
  ++deferred_;
  try {
    feeder_.post([this, task, stored, commands = work.store()] {
      run_and_publish(*task, *stored, commands, Thread::Feeder);
    });
  } catch (...) {
    // Refuse the work in the usual way, which needs the stream.
    --deferred_;
    feeder_.fence()->wait();
    const std::exception_ptr refusal = std::current_exception();
    run_and_publish(
        *task, *stored, [&](Stream&, Writing&) { std::rethrow_exception(refusal); },
        Thread::Caller);
  }
}

std::shared_ptr<Fence> QueueState::run_and_publish(Task& task, const Prerequisites& prerequisites,
                                                   Commands commands, Thread thread) {
  Writing writing;
  std::shared_ptr<Fence> fence;
  std::exception_ptr failure;
  auto awaited = prerequisites.tasks.begin();
  try {
    for (; awaited != prerequisites.tasks.end(); ++awaited) make_stream_wait_for(**awaited);
    for (const std::shared_ptr<Fence>& foreign : prerequisites.fences) {
      make_stream_wait_for(foreign);
    }
    commands(*stream_, writing);
    writing.begin();
    fence = stream_->record();
  } catch (...) {
    failure = std::current_exception();
    // Later work will wait only for this task, so wait here for its remaining predecessors.
    for (; awaited != prerequisites.tasks.end(); ++awaited) (*awaited)->await();
    if (writing.has_begun() || thread == Thread::Feeder) {
      task.fail(failure, writing.has_begun());
    } else {
      task.refuse(failure);
    }
    fence = fence_after_failure(writing);
  }
  // Before publishing, so that whoever sees the task end also finds the stream free.
  if (thread == Thread::Feeder) --deferred_;
  task.publish(fence);
  if (failure && thread == Thread::Caller) std::rethrow_exception(failure);
  return fence;
}

// Returns the fence to publish after a failure, or null if it synchronized the stream instead. It
// must synchronize after a partial write, because other libraries are not made to wait for failed
// work. Errors here are ignored, since the first failure is more informative.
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

void QueueState::make_stream_wait_for(Task& earlier) {
  if (earlier.is_settled()) return;
  // A stream that can call need not wait here for another queue's feeder.
  if (earlier.is_published() || !stream_->can_call()) {
    const std::shared_ptr<Fence>& fence = earlier.fence();
    if (!fence) return;
    if (earlier.is_usable() && stream_->can_wait(*fence)) {
      stream_->wait(fence);
      return;
    }
  }
  if (stream_->can_call()) {
    // The waiting task keeps `earlier` alive, as one of its predecessors.
    stream_->call([&earlier] { earlier.await(); });
  } else {
    earlier.await();
  }
}

void QueueState::make_stream_wait_for(const std::shared_ptr<Fence>& fence) {
  if (stream_->can_wait(*fence)) {
    stream_->wait(fence);
  } else if (stream_->can_call()) {
    stream_->call([fence] { wait_ignoring_failure(*fence); });
  } else {
    fence->wait();
  }
}

}  // namespace devferry::detail

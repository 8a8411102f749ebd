#include "runtime/ordering.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/damage.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/interruption.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

struct FailureLog {
  std::exception_ptr first;
  /// Keeps alive the memory that the failed tasks wrote. A damage mark lasts only as long as its
  /// `Memory`, and that of an imported array would otherwise be released with the task, before the
  /// failure is reported.
  std::vector<std::shared_ptr<Memory>> damaged_memory;
  /// The writes whose marks change once the failure has been reported.
  Accesses awaiting_report;
};

namespace {

struct Schedule {
  Mutex mutex;  // Held only for bookkeeping, never across a driver call.
  Hazards hazards;
};

Schedule& schedule() {
  static Schedule& instance = *new Schedule;
  return instance;
}

std::atomic<std::int64_t> unsettled_tasks{0};

template <class Footprints>
Tasks conflicts_with(const Footprints& footprints) {
  Tasks conflicts;
  if (unsettled_tasks.load() == 0) return conflicts;
  const std::scoped_lock lock(schedule().mutex);
  for (const Footprint& footprint : footprints) schedule().hazards.find(footprint, conflicts);
  return conflicts;
}

bool try_stream_waits(const Task& task, const Streams& consumers) {
  if (consumers.empty() || !task.is_usable()) return false;
  const std::shared_ptr<Fence>& fence = task.fence_unless_interrupted();
  return fence && std::ranges::all_of(consumers, [&](const std::shared_ptr<Stream>& consumer) {
           if (!consumer->can_wait(*fence) || consumer->is_capturing()) return false;
           consumer->wait(fence);
           return true;
         });
}

void wait_for_conflicts(std::span<const Access> accesses, const Streams& consumers = {}) {
  for (const Access& access : accesses) access.memory->device.state().check_usable();
  for (const std::shared_ptr<Task>& task : conflicts_with(accesses)) {
    if (!try_stream_waits(*task, consumers)) task->finish_unless_interrupted();
  }
}

void throw_if_damaged(std::span<const Access> accesses) {
  if (const std::exception_ptr damage = find_damage(accesses)) std::rethrow_exception(damage);
}

void throw_if_export_is_damaged(Access access) {
  if (!access.reads()) return;
  access.mode = Mode::Read;  // Whether the consumer will also write is not known.
  throw_if_damaged({&access, 1});
}

/// Updates the damage marks of `writes` just before their failure is reported to the caller. `log`
/// identifies their queue.
void mark_as_reported(const Accesses& writes, const FailureLog& log) {
  if (writes.empty()) return;
  // Work that was enqueued before this report expects the new values, so it must fail too. Finish
  // it while the marks are still in place.
  for (const std::shared_ptr<Task>& task : conflicts_with(writes)) task->finish();
  record_report(writes, &log);
}

/// Whether `fence` has been reached. The query itself may fail while the work is still running, and
/// only waiting can distinguish that from a failure of the work.
bool has_passed(Fence& fence) {
  try {
    return fence.done();
  } catch (const Error&) {
    fence.wait();
    return true;
  }
}

}  // namespace

std::shared_ptr<FailureLog> Task::make_log() { return std::make_shared<FailureLog>(); }

std::exception_ptr Task::take_failure(FailureLog& log) {
  FailureLog taken;  // Destroyed after the lock is released.
  {
    const std::scoped_lock lock(schedule().mutex);
    std::swap(taken, log);
  }
  mark_as_reported(taken.awaiting_report, log);
  return taken.first;
}

Task::Task(Device device, std::shared_ptr<FailureLog> log, Accesses accesses,
           Attachments attachments)
    : device_(std::move(device)),
      log_(std::move(log)),
      accesses_(std::move(accesses)),
      attachments_(std::move(attachments)) {}

void Task::enroll(Tasks& predecessors) {
  const std::shared_ptr<Task> self = shared_from_this();
  const std::scoped_lock lock(schedule().mutex);
  for (const Access& access : accesses_) schedule().hazards.find(access, predecessors);
  for (const Access& access : accesses_) schedule().hazards.add(access, self, log_.get());
  for (const std::shared_ptr<Task>& earlier : predecessors) earlier->sealed_ = true;
  predecessors_ = predecessors;
  ++unsettled_tasks;
}

bool Task::extend(const Accesses& accesses, const void* keep_alive) {
  // This limit bounds the cost of the search below, and the memory that one task keeps alive.
  constexpr std::size_t kMaxAccesses = 16;
  const auto is_new = [&](const Access& access) {
    return std::ranges::find(accesses_, access) == accesses_.end();
  };
  const std::scoped_lock lock(schedule().mutex);
  if (sealed_ || failure_ || attachments_.check || attachments_.keep_alive.get() != keep_alive ||
      std::ranges::any_of(accesses, touches_damage) ||
      std::ranges::any_of(accesses_, touches_damage)) {
    return false;
  }
  first_new_access_ = accesses_.size();
  if (const std::size_t added = std::ranges::count_if(accesses, is_new); added > 0) {
    Tasks conflicts;
    for (const Access& access : accesses) schedule().hazards.find(access, conflicts);
    const auto is_ours = [&](const auto& other) { return shares_queue_with(*other); };
    if (accesses_.size() + added > kMaxAccesses || !std::ranges::all_of(conflicts, is_ours)) {
      return false;
    }
    for (const Access& access : accesses) {
      if (!is_new(access)) continue;
      schedule().hazards.add(access, shared_from_this(), log_.get());
      accesses_.push_back(access);
    }
  }
  published_ = false;
  return true;
}

void Task::publish(std::shared_ptr<Fence> fence) {
  fence_ = std::move(fence);
  published_ = true;
  published_.notify_all();
}

void Task::fail(std::exception_ptr failure, bool may_have_written) {
  const std::scoped_lock lock(schedule().mutex);
  if (!failure_) failure_ = std::move(failure);
  may_have_written_ = may_have_written_ || may_have_written;
}

void Task::refuse(std::exception_ptr refusal) {
  const std::scoped_lock lock(schedule().mutex);
  refusal_ = std::move(refusal);
  sealed_ = true;
}

const std::shared_ptr<Fence>& Task::fence() const {
  if (!sealed_.load()) {
    const std::scoped_lock lock(schedule().mutex);
    sealed_ = true;
  }
  published_.wait(false);
  return fence_;
}

const std::shared_ptr<Fence>& Task::fence_unless_interrupted() const {
  poll_interruptibly([this] { return is_published(); });
  return fence();
}

bool Task::is_usable() const { return device_.state().is_usable(); }

void Task::await() { reach_fence(true); }

bool Task::poll() {
  if (is_settled()) return true;
  if (!published_.load() || !reach_fence(false)) return false;
  settle();
  return true;
}

void Task::finish() {
  if (is_settled()) return;
  await();
  settle();
}

void Task::finish_unless_interrupted() {
  poll_interruptibly([this] { return poll(); });
  finish();
}

std::exception_ptr Task::unreported_failure() const {
  FailureLog taken;  // Destroyed after the lock is released.
  {
    const std::scoped_lock lock(schedule().mutex);
    if (!queue_failure_ || queue_failure_ != log_->first) return nullptr;
    std::swap(taken, *log_);
    log_->first = taken.first;
  }
  mark_as_reported(taken.awaiting_report, *log_);
  return taken.first;
}

bool Task::reach_fence(bool blocking) {
  if (ended_.load()) return true;
  try {
    if (const std::shared_ptr<Fence>& target = fence()) {
      device_.state().check_usable();
      if (blocking) {
        target->wait();
      } else if (!has_passed(*target)) {
        return false;
      }
    }
  } catch (const Error&) {
    fail(std::current_exception());
  }
  ended_ = true;
  return true;
}

// Predecessors settle first, so that damage is recorded in the order in which it happened. Chains
// can be long, hence the explicit stack.
void Task::settle() {
  Tasks stack{shared_from_this()};
  while (!stack.empty()) {
    const std::shared_ptr<Task> task = stack.back();
    const std::size_t depth = stack.size();
    {
      const std::scoped_lock lock(schedule().mutex);
      for (const std::shared_ptr<Task>& earlier : task->predecessors_) {
        if (!earlier->is_settled()) stack.push_back(earlier);
      }
    }
    if (stack.size() > depth) continue;
    task->await();
    task->conclude();
    stack.pop_back();
  }
}

void Task::conclude() {
  // These are declared before the lock so that they are destroyed after it is released.
  Accesses accesses;
  Attachments attachments;
  Tasks predecessors;
  const std::scoped_lock lock(schedule().mutex);
  if (is_settled()) return;
  accesses.swap(accesses_);
  std::swap(attachments, attachments_);
  predecessors.swap(predecessors_);

  const std::span ran = std::span(accesses).first(refusal_ ? first_new_access_ : accesses.size());
  const bool wrote_nothing = failure_ && !may_have_written_;
  bool is_fault = false;
  if (!failure_) {
    failure_ = find_damage(ran);
    is_fault = failure_ && stems_from_fault(failure_);
  }
  if (!failure_ && attachments.check) {
    try {
      attachments.check();
    } catch (...) {
      failure_ = std::current_exception();
      is_fault = true;
    }
  }
  if (!failure_) {
    record_success(ran);
  } else if (is_fault) {
    record_fault(ran, failure_, log_.get());
  } else if (wrote_nothing) {
    record_refusal(ran, failure_, log_.get());
  } else {
    record_failure(ran, failure_);
  }
  if (refusal_) record_refusal(std::span(accesses).subspan(ran.size()), refusal_);

  if (!log_->first) log_->first = failure_;
  queue_failure_ = log_->first;
  for (const Access& access : ran) {
    if (!failure_ || !access.writes()) continue;
    log_->damaged_memory.push_back(access.memory);
    if (wrote_nothing || is_fault) log_->awaiting_report.push_back(access);
  }
  for (const Access& access : accesses) schedule().hazards.remove(access, log_.get());
  settled_ = true;
  --unsettled_tasks;
}

bool is_ready(const Footprint& footprint) {
  return conflicts_with(std::span(&footprint, 1)).empty() && !touches_damage(footprint);
}

void run_blocking(std::span<const Access> accesses, FunctionRef<void(Writing&)> work) {
  wait_for_conflicts(accesses);
  finish_foreign_work(accesses, Use::BlockingCall);
  throw_if_damaged(accesses);
  Writing writing;
  try {
    work(writing);
  } catch (const std::exception&) {
    if (writing.has_begun()) {
      record_failure(accesses, std::current_exception());
    } else {
      record_refusal(accesses, std::current_exception());
    }
    throw;
  }
  record_success(accesses);
}

void finish_conflicts(const Footprint& footprint) {
  for (const std::shared_ptr<Task>& task : conflicts_with(std::span(&footprint, 1))) {
    task->finish_unless_interrupted();
  }
}

void settle_ended_conflicts(const Footprint& footprint) {
  for (const std::shared_ptr<Task>& task : conflicts_with(std::span(&footprint, 1))) task->poll();
}

void prepare_export(const Access& access, Use use) {
  wait_for_conflicts({&access, 1});
  finish_foreign_work({&access, 1}, use);
  throw_if_export_is_damaged(access);
}

void prepare_export(const Access& access, const Streams& consumers, OwnWork own_work) {
  wait_for_conflicts({&access, 1}, own_work == OwnWork::StreamsWait ? consumers : Streams());
  for (const std::shared_ptr<Stream>& consumer : consumers) {
    order_after_foreign_work(access, *consumer);
  }
  throw_if_export_is_damaged(access);
}

}  // namespace devferry::detail

#include "serial/background/jobs.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/interruption.hpp"
#include "serial/ranks/rounds.hpp"
#include "support/text.hpp"
#include "threads/signals_blocked.hpp"

namespace devferry::detail {
namespace {

using Jobs = std::vector<std::shared_ptr<SaveJob>>;

/// One snapshot can be taken while another is being written.
constexpr std::size_t kMaxInFlight = 2;

std::atomic<bool> waits_at_exit = true;

/// A save's own callbacks may save too, and must not wait for it.
thread_local bool is_in_job = false;

/// Whether the two may be ranks of one save, in a program whose ranks are threads. Neither may then
/// wait for the other.
bool are_peers(const Turn& a, const Turn& b) {
  return a.rank && b.rank && a.rank != b.rank && a.caller != b.caller;
}

bool must_follow(const Turn& later, const Turn& earlier) {
  return !are_peers(later, earlier) &&
         (later.place == earlier.place || (later.rank && earlier.rank));
}

class Registry {
 public:
  static Registry& get() {
    // Never destroyed, because threads use it until the end.
    static Registry& registry = *new Registry;
    return registry;
  }

  /// Calls `use` with this process's jobs that are still referred to, oldest first. If that returns
  /// a job, it is added before any other can be.
  void with_jobs(FunctionRef<std::shared_ptr<SaveJob>(const Jobs&)> use) {
    Jobs jobs;  // Dropping a job may run the program's code, so this outlives the lock.
    const std::scoped_lock lock(mutex_);
    if (std::exchange(generation_, fork_generation()) != fork_generation()) {
      jobs_.clear();
      threads_ = 0;
    }
    std::erase_if(jobs_, [&](const std::weak_ptr<SaveJob>& weak) {
      const std::shared_ptr<SaveJob> job = weak.lock();
      if (job) jobs.push_back(job);
      return !job || (job->is_done() && !job->failure());
    });
    if (const std::shared_ptr<SaveJob> added = use(jobs)) jobs_.push_back(added);
  }

  Jobs jobs() {
    Jobs all;
    with_jobs([&](const Jobs& jobs) {
      all = jobs;
      return nullptr;
    });
    return all;
  }

  /// The threads of jobs that have not let go of everything yet.
  std::atomic<int>& threads() { return threads_; }

 private:
  Mutex mutex_;
  unsigned generation_ = fork_generation();
  std::vector<std::weak_ptr<SaveJob>> jobs_;
  std::atomic<int> threads_ = 0;
};

Jobs unfinished(Jobs jobs, FunctionRef<bool(const Turn&)> is_wanted) {
  std::erase_if(jobs, [&](const auto& job) { return job->is_done() || !is_wanted(job->turn()); });
  return jobs;
}

/// Registers a job once fewer than `limit` others are in flight. Returns those that it must follow.
Jobs enter(const std::shared_ptr<SaveJob>& job, std::size_t limit) {
  const Turn& turn = job->turn();
  while (true) {
    Jobs rivals;
    Registry::get().with_jobs([&](const Jobs& jobs) {
      rivals = unfinished(jobs, [&](const Turn& other) { return !are_peers(turn, other); });
      return rivals.size() < limit ? job : nullptr;
    });
    if (rivals.size() < limit)
      return unfinished(rivals, [&](const Turn& other) { return must_follow(turn, other); });
    while (std::ranges::none_of(rivals, [](const auto& rival) { return rival->is_done(); })) {
      check_interruption();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

}  // namespace

std::shared_ptr<SaveJob> SaveJob::start(Turn turn, FunctionRef<Work()> prepare) {
  auto job = std::make_shared<SaveJob>(std::move(turn));
  Jobs earlier = enter(job, is_in_job ? SIZE_MAX : kMaxInFlight);
  try {
    launch(job, std::move(earlier), prepare());
  } catch (...) {
    job->finish();
    throw;
  }
  return job;
}

void SaveJob::start_unwatched(Turn turn, Work work) {
  const auto job = std::make_shared<SaveJob>(std::move(turn));
  job->mark_seen();
  launch(job, enter(job, SIZE_MAX), std::move(work));
}

void SaveJob::launch(std::shared_ptr<SaveJob> job, Jobs earlier, Work work) {
  // Registered this late, it runs before the destructors of what the first save used.
  [[maybe_unused]] static const int kRegistered = std::atexit([] {
    if (waits_at_exit) finish_saves();
  });
  const auto serve = [](std::shared_ptr<SaveJob> job, Jobs earlier, Work work) {
    pthread_setname_np(pthread_self(), "devferry-save");
    is_in_job = true;
    for (; !earlier.empty(); earlier.pop_back()) earlier.back()->wait();
    try {
      work();
    } catch (...) {
      job->failure_ = std::current_exception();
      job->message_ = describe_failure(job->failure_).message;
    }
    work = nullptr;  // Its snapshot is free for the next save before that can start.
    job->finish();
    job.reset();
    --Registry::get().threads();
  };
  ++Registry::get().threads();
  try {
    const SignalsBlocked blocked;
    std::thread(serve, job, std::move(earlier), std::move(work)).detach();
  } catch (...) {
    --Registry::get().threads();
    job->finish();
    throw;
  }
}

void SaveJob::finish() {
  const std::scoped_lock lock(mutex_);
  is_done_ = true;
  finished_.notify_all();
}

void SaveJob::wait() const {
  if (is_done_) return;
  if (!is_ours()) fail<Error>("this save goes on in the process that this one was forked from");
  for (;; check_interruption()) {
    std::unique_lock lock(mutex_);
    if (finished_.wait_for(lock, kCheckEvery, [&] { return is_done(); })) return;
  }
}

void SaveJob::report_if_unseen() noexcept {
  if (!is_done_ || !failure_ || !is_ours() || mark_seen()) return;
  std::fprintf(
      stderr,
      "devferry: the background save to '%s' failed, and nothing asked for its result: %s\n",
      turn_.place.c_str(), message_.c_str());
}

bool has_background_saves() { return !Registry::get().jobs().empty(); }

void wait_for_turn(const Turn& turn) {
  if (is_in_job) return;
  const auto is_earlier = [&](const Turn& other) { return must_follow(turn, other); };
  for (const auto& job : unfinished(Registry::get().jobs(), is_earlier)) job->wait();
}

void wait_for_saves() {
  if (is_in_job) return;
  for (const auto& job : Registry::get().jobs()) job->wait();
}

void leave_exit_to_program() { waits_at_exit = false; }

void finish_saves() {
  if (is_in_job) return;
  wait_for_saves();
  while (Registry::get().threads() > 0) {
    check_interruption();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  for (const auto& job : Registry::get().jobs()) job->report_if_unseen();
}

}  // namespace devferry::detail

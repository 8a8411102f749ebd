#include "threads/thread_pool.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

#include "support/machine_limits.hpp"
#include "support/text.hpp"
#include "threads/signals_blocked.hpp"

namespace devferry::detail {
namespace {

/// Far more threads than any memory system can keep busy, so a larger value must be a typo.
constexpr int kMaxThreads = 1024;

int allowed_cpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

/// Spins until `is_ready`, but for no longer than sleeping and waking up would take. It yields the
/// core to any thread that has work.
void spin_until(FunctionRef<bool()> is_ready) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kSpinTime{50};
  if (is_ready()) return;
  for (const auto end = Clock::now() + kSpinTime; Clock::now() < end;) {
    std::this_thread::yield();
    if (is_ready()) return;
  }
}

/// Locks a mutex, spinning first, because the mutex is held too briefly to be worth sleeping for.
void spin_then_lock(std::unique_lock<std::mutex>& lock) {
  spin_until([&] { return lock.try_lock(); });
  if (!lock) lock.lock();
}

/// The state of one `parallel_for` call. It lives on the caller's stack.
struct Job {
  FunctionRef<void(std::int64_t)> task;
  std::int64_t count = 0;
  std::atomic<std::int64_t> next = 0;
  std::atomic<int> helpers = 0;  ///< Changed only under the pool's mutex.

  void work() {
    for (std::int64_t index = next++; index < count; index = next++) task(index);
  }
};

/// The thread pool. A caller waits only for workers that have started on its job, so a busy or
/// sleeping pool costs it only the wake-up call.
class Pool {
 public:
  const int threads = choose_thread_count(std::getenv("DEVFERRY_NUM_THREADS"));

  void run(Job& job) {
    const int wanted = static_cast<int>(std::min<std::int64_t>(threads, job.count)) - 1;
    std::unique_lock lock(mutex_, std::defer_lock);
    spin_then_lock(lock);
    start_workers(wanted);
    open_jobs_.push_back(&job);
    lock.unlock();
    ++jobs_opened_;
    for (int i = 0; i < wanted; ++i) job_opened_.notify_one();
    job.work();

    // Each helper has at most one task left, so spinning is usually cheaper than sleeping.
    spin_until([&] { return job.helpers == 0; });
    spin_then_lock(lock);
    std::erase(open_jobs_, &job);
    helper_left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void start_workers(int wanted) {
    if (workers_ >= wanted) return;
    const SignalsBlocked blocked;
    // If a thread cannot be created, the callers do the work themselves.
    for (pthread_t thread{}; workers_ < wanted; ++workers_) {
      if (pthread_create(&thread, nullptr, &Pool::serve, this) != 0) break;
      pthread_setname_np(thread, "devferry-copy");
      pthread_detach(thread);
    }
  }

  [[noreturn]] static void* serve(void* self) {
    Pool& pool = *static_cast<Pool*>(self);
    std::unique_lock lock(pool.mutex_);
    while (true) {
      pool.job_opened_.wait(lock, [&] { return !pool.open_jobs_.empty(); });
      Job* job = pool.open_jobs_.front();
      ++job->helpers;
      lock.unlock();
      job->work();
      spin_then_lock(lock);
      std::erase(pool.open_jobs_, job);
      if (--job->helpers == 0) pool.helper_left_.notify_all();
      if (!pool.open_jobs_.empty()) continue;

      // Spin before sleeping. In a loop of copies or launches, the next job arrives sooner than a
      // sleeping thread could wake up.
      const std::uint64_t seen = pool.jobs_opened_;
      lock.unlock();
      spin_until([&] { return pool.jobs_opened_ != seen; });
      spin_then_lock(lock);
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable helper_left_;
  std::vector<Job*> open_jobs_;
  std::atomic<std::uint64_t> jobs_opened_ = 0;
  int workers_ = 0;
};

/// Never destroyed, so that copies still work while the process exits. A forked child has none of
/// the workers and may find the mutex locked, so it abandons its parent's pool.
std::atomic<Pool*> current_pool = nullptr;

[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

int choose_thread_count(const char* setting, const std::filesystem::path& root) {
  const std::string_view text = setting == nullptr ? "" : setting;
  if (text.empty()) {
    const std::int64_t cpus = allowed_cpus();
    return static_cast<int>(std::min(cpus, cpu_quota(root).value_or(cpus)));
  }
  int count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc{} || end != text.end() || count < 1 || count > kMaxThreads) {
    fail<std::invalid_argument>("DEVFERRY_NUM_THREADS must be a whole number from 1 to ",
                                kMaxThreads, ", not '", text, "'");
  }
  return count;
}

int thread_count() { return pool().threads; }

void parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task) {
  Job job{task, count};
  if (count > 1 && thread_count() > 1) {
    pool().run(job);
  } else {
    job.work();
  }
}

}  // namespace devferry::detail

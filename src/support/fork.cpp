#include "support/fork.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

namespace devferry::detail {
namespace {

// A thread holds a read lock on this while it holds any `Mutex`. `fork` takes the write lock.
pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
std::atomic<long> background_jobs{0};
std::atomic<unsigned> generation{0};

// The number of `Mutex`es that this thread holds. A fork while it is nonzero comes from a driver
// that is about to run a helper program, as NVIDIA's does at startup. Such a fork skips the gate:
// it could never lock it, and does not need to.
thread_local int locks_held = 0;

std::vector<ForkHooks>& all_hooks() {
  static auto& instance = *new std::vector<ForkHooks>;
  return instance;
}

/// The hooks' own locks must skip the gate, which this thread has closed.
void run_hooks(void (*ForkHooks::*which)()) {
  ++locks_held;
  for (const ForkHooks& hooks : all_hooks()) (hooks.*which)();
  --locks_held;
}

void before_fork() {
  if (locks_held > 0) return;
  while (true) {
    pthread_rwlock_wrlock(&gate);
    if (background_jobs.load() == 0) break;
    pthread_rwlock_unlock(&gate);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  run_hooks(&ForkHooks::before);
}

void in_parent() {
  if (locks_held > 0) return;
  run_hooks(&ForkHooks::in_parent);
  pthread_rwlock_unlock(&gate);
}

void in_child() {
  // The lock remembers its writer's thread id, which has changed, so it cannot be unlocked.
  pthread_rwlock_init(&gate, nullptr);
  ++generation;
  if (locks_held > 0) return;
  run_hooks(&ForkHooks::in_child);
  run_hooks(&ForkHooks::last_in_child);
}

[[maybe_unused]] const int kRegistered = pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

unsigned fork_generation() { return generation.load(std::memory_order_relaxed); }

void Mutex::lock() {
  if (locks_held++ == 0) pthread_rwlock_rdlock(&gate);
  mutex_.lock();
}

void Mutex::unlock() {
  mutex_.unlock();
  if (--locks_held == 0) pthread_rwlock_unlock(&gate);
}

void add_fork_hooks(const ForkHooks& hooks) {
  static Mutex mutex;
  const std::scoped_lock lock(mutex);
  all_hooks().push_back(hooks);
}

void begin_background_job() { ++background_jobs; }
void end_background_job() { --background_jobs; }

}  // namespace devferry::detail

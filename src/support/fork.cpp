#include "support/fork.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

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

void before_fork() {
  if (locks_held > 0) return;
  while (true) {
    pthread_rwlock_wrlock(&gate);
    if (background_jobs.load() == 0) return;
    pthread_rwlock_unlock(&gate);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

void in_parent() {
  if (locks_held == 0) pthread_rwlock_unlock(&gate);
}

void in_child() {
  // The lock remembers its writer's thread id, which has changed, so it cannot be unlocked.
  pthread_rwlock_init(&gate, nullptr);
  ++generation;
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

void begin_background_job() { ++background_jobs; }
void end_background_job() { --background_jobs; }

}  // namespace devferry::detail

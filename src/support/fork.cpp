#include "support/fork.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace devferry::detail {
namespace {

// A thread holds this shared while it holds any `Mutex`.
pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
std::atomic<long> background_jobs{0};
std::atomic<unsigned> generation{0};

// A fork from inside one of our locks is a driver's, which is about to run a helper program, as
// NVIDIA's does when it starts. It could never get the gate, and has no use for it.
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

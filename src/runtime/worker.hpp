#pragma once

#include <functional>
#include <memory>

#include "runtime/backend.hpp"

namespace devferry::detail {

/// Runs jobs in order on a thread of its own, which starts with the first job, and again in a
/// forked child. Destroying it waits for the jobs. Fed by one thread at a time.
class Worker {
 public:
  Worker();
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// `job` must not throw. Throws `DeviceError` if the thread cannot be started.
  void post(std::function<void()> job);

  /// A fence behind the jobs posted so far.
  std::shared_ptr<Fence> fence();

 private:
  class Thread;
  void forget_parents_thread();

  std::shared_ptr<Thread> thread_;
};

}  // namespace devferry::detail

#pragma once

#include <functional>
#include <memory>

#include "runtime/backend.hpp"

namespace devferry::detail {

/// Runs jobs in order on its own thread. The thread starts with the first job, and is started again
/// in a forked child. The destructor waits for the jobs. Only one thread at a time may post jobs.
class Worker {
 public:
  Worker();
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// `job` must not throw. Throws `DeviceError` if the thread cannot be started.
  void post(std::function<void()> job);

  /// A fence that is reached once the jobs posted so far have run.
  std::shared_ptr<Fence> fence();

 private:
  class Thread;
  void forget_parents_thread();

  std::shared_ptr<Thread> thread_;
};

}  // namespace devferry::detail

#pragma once

// Fork safety. `fork` waits until no thread holds one of devferry's locks and all background jobs
// have ended, so the child inherits consistent state and fully written data.

#include <mutex>

namespace devferry::detail {

/// The number of forks between the original process and this one. An object that represents a
/// thread or a driver records this value, and becomes unusable when it changes.
unsigned fork_generation();

/// A mutex that is never held across `fork`. While holding one, do nothing that needs Python's GIL,
/// such as releasing a buffer.
class Mutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

/// Functions to run around every `fork`. No other thread
/// holds a `Mutex` meanwhile. They must not throw.
struct ForkHooks {
  void (*before)() = [] {};
  void (*in_parent)() = [] {};
  void (*in_child)() = [] {};
  /// Runs after every `in_child`, so it may use what other hooks have to set right first.
  void (*last_in_child)() = [] {};
};

void add_fork_hooks(const ForkHooks& hooks);

/// Call the first when a background job is posted, and the second once the job has run.
void begin_background_job();
void end_background_job();

}  // namespace devferry::detail

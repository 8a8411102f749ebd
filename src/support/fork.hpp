#pragma once

// What lets a forked child go on. `fork` waits until no thread is inside one of devferry's locks
// and no background job is left, so the child inherits consistent state and finished data.

#include <mutex>

namespace devferry::detail {

/// How many forks lie between the first process and this one. State that stands for a thread or a
/// driver remembers it, and is dead once it differs.
unsigned fork_generation();

/// A mutex that is never held across `fork`. Nothing that needs Python's GIL, such as dropping a
/// buffer, may run under one.
class Mutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

/// Bracket each background job, from when it is posted until it has run.
void begin_background_job();
void end_background_job();

}  // namespace devferry::detail

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/access.hpp"

namespace devferry::detail {

class Task;
using Tasks = std::vector<std::shared_ptr<Task>>;

/// Which unfinished tasks read and write which bytes. Not thread-safe.
class Hazards {
 public:
  /// Adds to `found` the tasks that `access` must wait for. Those wait for any earlier ones.
  void find(const Access& access, Tasks& found) const;

  /// `queue` names the task's queue: being in order, it needs only its latest reader kept.
  void add(const Access& access, const std::shared_ptr<Task>& task, const void* queue);

  void remove(const Access& access, const Task* task);

 private:
  struct Reader {
    std::shared_ptr<Task> task;
    const void* queue;
  };
  /// Bytes that the same tasks use. Segments never overlap.
  struct Segment {
    std::int64_t end = 0;
    std::shared_ptr<Task> writer = nullptr;
    std::vector<Reader> readers = {};
  };
  using Key = std::pair<std::uintptr_t, std::int64_t>;  // Space and first byte.
  using Segments = std::map<Key, Segment>;

  /// Makes `key` the edge of any segment that covers it.
  void split_at(Key key);

  Segments segments_;
};

}  // namespace devferry::detail

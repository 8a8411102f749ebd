#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/access.hpp"
#include "runtime/interval_tree.hpp"

namespace devferry::detail {

class Task;
using Tasks = std::vector<std::shared_ptr<Task>>;

/// Which unfinished tasks read and write which bytes. Not thread-safe.
///
/// A queue runs in order, so waiting for its latest task that conflicts is as good as waiting for
/// all of them. That keeps each call logarithmic in the number of tasks, however their ranges lie.
/// It is linear in the number of queues that have work around those bytes.
class Hazards {
 public:
  /// Adds to `found` the tasks that `footprint` must wait for. Those wait for any earlier ones.
  void find(const Footprint& footprint, Tasks& found) const;

  /// `task` is the newest of `queue`, and waits for the tasks that `find` gives.
  void add(const Footprint& footprint, const std::shared_ptr<Task>& task, const void* queue);

  /// Undoes one `add` of the oldest task of `queue`.
  void remove(const Footprint& footprint, const void* queue);

 private:
  /// One queue's reads, or its writes, in one space.
  struct Track {
    /// One for each `add`, oldest first, with consecutive numbers from `first_number`.
    std::deque<std::shared_ptr<Task>> tasks;
    std::uint64_t first_number = 1;
    /// The number of the latest task on each byte. These ranges never overlap. Numbers of tasks
    /// that have been removed stay until there are enough of them to be worth a sweep.
    IntervalTree latest;
    std::size_t size_after_sweep = 0;
    /// Covers all of `latest`. It is the track's entry in `extents_`, unless it is empty.
    ByteRange extent;

    void clear(ByteRange range);
    void sweep();
  };

  /// A space, and whether it is written.
  using Use = std::pair<const void*, bool>;

  std::vector<Track*> tracks_meeting(Use use, ByteRange range) const;
  void set_extent(Use use, Track& track, ByteRange extent);

  std::map<std::pair<const void*, Use>, Track> tracks_;  // By queue.
  /// Finds the tracks that matter to a range. An entry's number is the track's address.
  std::map<Use, IntervalTree> extents_;
};

}  // namespace devferry::detail

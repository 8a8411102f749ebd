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

/// Tracks which bytes each unfinished task reads and writes. Not thread-safe.
///
/// A queue runs in order, so waiting for its latest conflicting task is as good as waiting for all
/// of them. Each call is therefore logarithmic in the number of tasks, whatever their ranges. It is
/// linear in the number of queues that have work around those bytes.
class Hazards {
 public:
  /// Appends to `found` the tasks that `footprint` must wait for directly. Those tasks in turn wait
  /// for any earlier conflicting ones.
  void find(const Footprint& footprint, Tasks& found) const;

  /// Records that `task` uses `footprint`. The task must be the newest in `queue`, and must wait
  /// for the tasks that `find` returns.
  void add(const Footprint& footprint, const std::shared_ptr<Task>& task, const void* queue);

  /// Undoes one `add` of the oldest task of `queue`.
  void remove(const Footprint& footprint, const void* queue);

 private:
  /// The reads, or the writes, of one queue in one address space.
  struct Track {
    /// One entry per `add`, oldest first, numbered consecutively from `first_number`.
    std::deque<std::shared_ptr<Task>> tasks;
    std::uint64_t first_number = 1;
    /// Maps each byte to the number of the latest task that uses it. The ranges never overlap.
    /// Entries for removed tasks stay until there are enough of them to be worth a sweep.
    IntervalTree latest;
    std::size_t size_after_sweep = 0;
    /// A range that covers all of `latest`. Unless it is empty, it is this track's entry in
    /// `extents_`.
    ByteRange extent;

    void clear(ByteRange range);
    void sweep();
  };

  /// An address space, and true for writes or false for reads.
  using Use = std::pair<const void*, bool>;

  std::vector<Track*> tracks_overlapping(Use use, ByteRange range) const;
  void set_extent(Use use, Track& track, ByteRange extent);

  std::map<std::pair<const void*, Use>, Track> tracks_;  // Keyed by queue and use.
  /// An index of the tracks by their extents. Each entry's number is the address of a track.
  std::map<Use, IntervalTree> extents_;
};

}  // namespace devferry::detail

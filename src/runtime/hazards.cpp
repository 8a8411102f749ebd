#include "runtime/hazards.hpp"

#include <algorithm>

namespace devferry::detail {

void Hazards::Track::clear(ByteRange range) {
  for (const IntervalTree::Entry& entry : latest.overlapping(range)) {
    latest.erase(entry);
    for (const ByteRange rest : outside(entry.range, range)) latest.insert({rest, entry.number});
  }
}

void Hazards::Track::sweep() {
  // Sweep only once the number of ranges has doubled, which amortizes the cost.
  if (latest.size() <= (2 * size_after_sweep) + 16) return;
  for (const IntervalTree::Entry& entry : latest.overlapping(extent)) {
    if (entry.number < first_number) latest.erase(entry);
  }
  size_after_sweep = latest.size();
}

std::vector<Hazards::Track*> Hazards::tracks_overlapping(Use use, ByteRange range) const {
  std::vector<Track*> tracks;
  const auto extents = extents_.find(use);
  if (extents == extents_.end()) return tracks;
  extents->second.any_of(range, [&](const IntervalTree::Entry& entry) {
    tracks.push_back(reinterpret_cast<Track*>(entry.number));
    return false;
  });
  return tracks;
}

void Hazards::set_extent(Use use, Track& track, ByteRange extent) {
  if (extent == track.extent) return;
  IntervalTree& extents = extents_[use];
  const auto number = reinterpret_cast<std::uintptr_t>(&track);
  if (track.extent.size() > 0) extents.erase({track.extent, number});
  if (extent.size() > 0) extents.insert({extent, number});
  track.extent = extent;
  if (extents.empty()) extents_.erase(use);
}

void Hazards::find(const Footprint& footprint, Tasks& found) const {
  for (const bool written : {true, false}) {
    if (!written && !footprint.writes()) continue;
    for (const Track* track : tracks_overlapping({footprint.space, written}, footprint.range)) {
      const std::uint64_t number = track->latest.highest_number(footprint.range);
      if (number < track->first_number) continue;
      const std::shared_ptr<Task>& task = track->tasks[number - track->first_number];
      if (found.empty() || found.back() != task) found.push_back(task);
    }
  }
}

void Hazards::add(const Footprint& footprint, const std::shared_ptr<Task>& task,
                  const void* queue) {
  const ByteRange range = footprint.range;
  if (range.size() == 0) return;
  const Use own_use{footprint.space, footprint.writes()};
  Track& own = tracks_[{queue, own_use}];
  // A write is ordered after every earlier use of its bytes, so later work need only wait for the
  // write. Forget the earlier uses.
  for (const bool written : {true, false}) {
    if (!footprint.writes()) break;
    const Use use{footprint.space, written};
    for (Track* track : tracks_overlapping(use, range)) {
      if (track == &own) continue;
      track->clear(range);
      if (track->latest.empty()) set_extent(use, *track, {});
    }
  }
  own.clear(range);
  own.latest.insert({range, own.first_number + own.tasks.size()});
  own.tasks.push_back(task);
  set_extent(own_use, own,
             own.extent.size() == 0 ? range
                                    : ByteRange{std::min(own.extent.begin, range.begin),
                                                std::max(own.extent.end, range.end)});
}

void Hazards::remove(const Footprint& footprint, const void* queue) {
  if (footprint.range.size() == 0) return;
  const Use use{footprint.space, footprint.writes()};
  const auto found = tracks_.find({queue, use});
  Track& track = found->second;
  track.tasks.pop_front();
  ++track.first_number;
  if (track.tasks.empty()) {
    set_extent(use, track, {});
    tracks_.erase(found);
  } else {
    track.sweep();
  }
}

}  // namespace devferry::detail

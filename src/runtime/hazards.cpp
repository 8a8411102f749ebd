#include "runtime/hazards.hpp"

#include <algorithm>

namespace devferry::detail {
namespace {

using Key = std::pair<std::uintptr_t, std::int64_t>;

Key first_key(const Access& access) {
  return {reinterpret_cast<std::uintptr_t>(access.space), access.range.begin};
}

Key end_key(const Access& access) { return {first_key(access).first, access.range.end}; }

/// The segment that covers `key`, or else the next one.
auto segment_from(auto& segments, Key key) {
  const auto next = segments.lower_bound(key);
  if (next == segments.begin()) return next;
  const auto before = std::prev(next);
  return before->first.first == key.first && before->second.end > key.second ? before : next;
}

void add_once(Tasks& tasks, const std::shared_ptr<Task>& task) {
  if (task && (tasks.empty() || tasks.back() != task)) tasks.push_back(task);
}

}  // namespace

void Hazards::find(const Access& access, Tasks& found) const {
  if (access.range.size() == 0) return;
  for (auto it = segment_from(segments_, first_key(access));
       it != segments_.end() && it->first < end_key(access); ++it) {
    add_once(found, it->second.writer);
    if (!access.writes()) continue;
    for (const Reader& reader : it->second.readers) add_once(found, reader.task);
  }
}

void Hazards::add(const Access& access, const std::shared_ptr<Task>& task, const void* queue) {
  if (access.range.size() == 0) return;
  split_at(first_key(access));
  split_at(end_key(access));
  auto it = segments_.lower_bound(first_key(access));
  if (access.writes()) {
    it = segments_.erase(it, segments_.lower_bound(end_key(access)));
    segments_.emplace_hint(it, first_key(access), Segment{access.range.end, task});
    return;
  }
  for (Key key = first_key(access); key < end_key(access); key.second = (it++)->second.end) {
    if (it == segments_.end() || it->first != key) {
      const Key gap_end =
          it == segments_.end() ? end_key(access) : std::min(it->first, end_key(access));
      it = segments_.emplace_hint(it, key, Segment{gap_end.second});
    }
    std::erase_if(it->second.readers, [&](const Reader& reader) { return reader.queue == queue; });
    it->second.readers.push_back({task, queue});
  }
}

void Hazards::remove(const Access& access, const Task* task) {
  auto it = segment_from(segments_, first_key(access));
  while (it != segments_.end() && it->first < end_key(access)) {
    Segment& segment = it->second;
    if (segment.writer.get() == task) segment.writer = nullptr;
    std::erase_if(segment.readers, [&](const Reader& reader) { return reader.task.get() == task; });
    it = !segment.writer && segment.readers.empty() ? segments_.erase(it) : std::next(it);
  }
}

void Hazards::split_at(Key key) {
  const auto covering = segment_from(segments_, key);
  if (covering == segments_.end() || covering->first >= key) return;
  segments_.emplace(key, covering->second);
  covering->second.end = key.second;
}

}  // namespace devferry::detail

#include "runtime/damage.hpp"

#include <atomic>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/interval_tree.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// Why bytes are marked as damaged, from the longest-lasting cause to the shortest.
enum class Cause : std::uint8_t { Failure, Refusal, Fault, ReportedFault };

struct Mark {
  std::weak_ptr<Memory> memory;
  const void* space;
  ByteRange range;
  std::uint64_t pattern;
  std::string message;
  Cause cause;
  const void* queue;  ///< The queue that has yet to report a `Refusal` or `Fault`.
};

std::atomic<bool> any_marks{false};

/// All damage marks, indexed by the bytes that they cover. Not thread-safe.
class Marks {
 public:
  /// Adds a mark. Each time the number of marks has doubled, it also drops the marks on freed
  /// memory.
  void add(const Mark& mark) {
    if (all_.size() >= next_sweep_) {
      for (auto next = all_.begin(); next != all_.end();) {
        if (const Mark& old = (next++)->second; old.memory.expired()) erase(old);
      }
      next_sweep_ = (2 * all_.size()) + 16;
    }
    insert(mark);
  }

  /// The longest-lasting mark that forbids the access `footprint`, or null. The pointer is valid
  /// until the marks next change.
  const Mark* find(const Footprint& footprint) {
    const auto tree = by_range_.find(footprint.space);
    if (tree == by_range_.end()) return nullptr;
    const Mark* found = nullptr;
    std::vector<const Mark*> expired;
    tree->second.any_of(footprint.range, [&](const IntervalTree::Entry& entry) {
      const Mark& mark = mark_of(entry);
      if (mark.memory.expired()) {
        expired.push_back(&mark);
      } else if (mark.cause != Cause::ReportedFault || footprint.mode != Mode::ReadWrite) {
        if (found == nullptr || mark.cause < found->cause) found = &mark;
      }
      return found != nullptr && found->cause == Cause::Failure;
    });
    for (const Mark* mark : expired) erase(*mark);
    return found;
  }

  /// Clears the marks on the bytes that `written` overwrites. A strided write clears only marks
  /// with exactly the same range and pattern.
  void clear(const Access& written) {
    if (written.pattern != 0) {
      const Key key = key_of(written);
      for (auto same = all_.find(key); same != all_.end(); same = all_.find(key)) {
        erase(same->second);
      }
      return;
    }
    // Marks may stick out on either side of the write. All the remainders on one side start at the
    // write's edge, so among those with the same cause, queue and memory, the widest covers the
    // rest.
    using ByMemory = std::map<std::weak_ptr<Memory>, Mark, std::owner_less<>>;
    std::map<std::tuple<bool, Cause, const void*>, ByMemory> widest;
    for (const IntervalTree::Entry& entry : overlapping(written)) {
      const Mark& mark = mark_of(entry);
      for (const ByteRange part : outside(entry.range, written.range)) {
        ByMemory& alike = widest[{part.begin < written.range.begin, mark.cause, mark.queue}];
        const auto [kept, is_first] = alike.try_emplace(mark.memory, mark);
        if (is_first || part.size() > kept->second.range.size()) kept->second.range = part;
        kept->second.pattern = 0;
      }
      erase(mark);
    }
    for (const auto& [kind, alike] : widest) {
      for (const auto& [memory, rest] : alike) insert(rest);
    }
  }

  void report(const Footprint& footprint, const void* queue) {
    for (const IntervalTree::Entry& entry : overlapping(footprint)) {
      Mark mark = mark_of(entry);
      if (mark.queue != queue) continue;
      erase(mark_of(entry));
      if (mark.cause == Cause::Refusal) continue;
      mark.cause = Cause::ReportedFault;
      mark.queue = nullptr;
      insert(mark);
    }
  }

 private:
  using Key = std::tuple<const void*, std::int64_t, std::int64_t, std::uint64_t>;

  static Key key_of(const auto& bytes) {
    return {bytes.space, bytes.range.begin, bytes.range.end, bytes.pattern};
  }

  static IntervalTree::Entry entry_of(const Mark& mark) {
    return {mark.range, reinterpret_cast<std::uintptr_t>(&mark)};
  }

  static const Mark& mark_of(const IntervalTree::Entry& entry) {
    return *reinterpret_cast<const Mark*>(entry.number);
  }

  std::vector<IntervalTree::Entry> overlapping(const Footprint& footprint) const {
    const auto tree = by_range_.find(footprint.space);
    if (tree == by_range_.end()) return {};
    return tree->second.overlapping(footprint.range);
  }

  void insert(const Mark& mark) {
    by_range_[mark.space].insert(entry_of(all_.emplace(key_of(mark), mark)->second));
    any_marks = true;
  }

  void erase(const Mark& mark) {
    const auto tree = by_range_.find(mark.space);
    tree->second.erase(entry_of(mark));
    if (tree->second.empty()) by_range_.erase(tree);
    auto kept = all_.lower_bound(key_of(mark));
    while (&kept->second != &mark) ++kept;
    all_.erase(kept);
    any_marks = !all_.empty();
  }

  std::multimap<Key, Mark> all_;
  std::map<const void*, IntervalTree> by_range_;  // One tree per address space.
  std::size_t next_sweep_ = 0;
};

struct Damage {
  Mutex mutex;
  Marks marks;
};

Damage& damage() {
  static Damage& instance = *new Damage;
  return instance;
}

/// The error for work that read damaged bytes. It carries the message of the original failure, so
/// that messages do not nest as the damage spreads.
class DamagedInput : public DeviceError {
 public:
  DamagedInput(const std::string& device, const Mark& mark)
      : DeviceError(concat("cannot read memory on ", device, " that ",
                           mark.cause == Cause::Refusal
                               ? "a queue has failed to write; it has its old values once that "
                                 "queue's synchronize has reported the failure"
                               : "a failed write left undefined; overwrite it first",
                           ". The write failed with: ", mark.message)),
        cause_(mark.message),
        is_fault_(mark.cause >= Cause::Fault) {}

  const char* cause() const { return cause_.what(); }
  bool is_fault() const { return is_fault_; }

 private:
  std::runtime_error cause_;
  bool is_fault_;
};

std::string cause_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const DamagedInput& error) {
    return error.cause();
  } catch (const std::exception& error) {
    return error.what();
  }
}

bool writes_bytes(const Access& access) { return access.writes() && access.range.size() > 0; }

Mark mark_for(const Access& access, const std::exception_ptr& failure, Cause cause = Cause::Failure,
              const void* queue = nullptr) {
  const std::weak_ptr<Memory>& whole = access.memory->whole;
  return {whole.expired() ? std::weak_ptr(access.memory) : whole,
          access.space,
          access.range,
          access.pattern,
          cause_of(failure),
          cause,
          queue};
}

}  // namespace

bool touches_damage(const Footprint& footprint) {
  if (!any_marks.load()) return false;
  const std::scoped_lock lock(damage().mutex);
  return damage().marks.find({footprint.space, footprint.range, Mode::Read}) != nullptr;
}

std::exception_ptr find_damage(std::span<const Access> accesses) {
  if (!any_marks.load()) return nullptr;
  const std::scoped_lock lock(damage().mutex);
  std::exception_ptr found;
  for (const Access& access : accesses) {
    if (!access.reads()) continue;
    const Mark* mark = damage().marks.find(access);
    if (mark == nullptr || (found && mark->cause >= Cause::Fault)) continue;
    found = std::make_exception_ptr(DamagedInput(access.memory->device.spec(), *mark));
  }
  return found;
}

bool stems_from_fault(const std::exception_ptr& damage) {
  try {
    std::rethrow_exception(damage);
  } catch (const DamagedInput& error) {
    return error.is_fault();
  }
}

void record_success(std::span<const Access> accesses) {
  if (!any_marks.load()) return;
  const std::scoped_lock lock(damage().mutex);
  for (const Access& access : accesses) {
    if (writes_bytes(access)) damage().marks.clear(access);
  }
}

void record_failure(std::span<const Access> accesses, const std::exception_ptr& failure) {
  const std::scoped_lock lock(damage().mutex);
  for (const Access& access : accesses) {
    if (!writes_bytes(access)) continue;
    damage().marks.clear(access);
    damage().marks.add(mark_for(access, failure));
  }
}

void record_refusal(std::span<const Access> accesses, const std::exception_ptr& failure,
                    const void* queue) {
  const std::scoped_lock lock(damage().mutex);
  for (const Access& access : accesses) {
    if (!writes_bytes(access)) continue;
    // If the earlier parts of this write were refused too, nothing is half written, so the bytes do
    // not count as damaged by a failure.
    const Mark* earlier = access.damages_if_refused ? damage().marks.find(access) : nullptr;
    if (access.damages_if_refused && (earlier == nullptr || earlier->cause != Cause::Refusal)) {
      damage().marks.add(mark_for(access, failure));
    } else if (queue != nullptr) {
      damage().marks.add(mark_for(access, failure, Cause::Refusal, queue));
    }
  }
}

void record_fault(std::span<const Access> accesses, const std::exception_ptr& failure,
                  const void* queue) {
  const std::scoped_lock lock(damage().mutex);
  for (const Access& access : accesses) {
    if (!writes_bytes(access)) continue;
    damage().marks.clear(access);
    damage().marks.add(mark_for(access, failure, Cause::Fault, queue));
  }
}

void record_report(std::span<const Access> accesses, const void* queue) {
  const std::scoped_lock lock(damage().mutex);
  for (const Access& access : accesses) damage().marks.report(access, queue);
}

}  // namespace devferry::detail

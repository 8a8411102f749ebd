#include "runtime/damage.hpp"

#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/interval_tree.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

enum class Cause : std::uint8_t { Failure, Refusal, Fault, ReportedFault };

struct Mark {
  std::weak_ptr<Memory> memory;
  const void* space;
  ByteRange range;
  std::uint64_t pattern;
  std::string message;
  Cause cause;
  const void* queue;  ///< The one that has yet to report a `Refusal` or `Fault`.
};

std::atomic<bool> any_marks{false};

/// Every mark, by the bytes that it covers. Not thread-safe.
class Marks {
 public:
  /// Also drops the marks of freed memory, whenever the number of marks has doubled.
  void add(const Mark& mark) {
    if (all_.size() >= next_sweep_) {
      for (auto next = all_.begin(); next != all_.end();) {
        if (const Mark& old = (next++)->second; old.memory.expired()) erase(old);
      }
      next_sweep_ = (2 * all_.size()) + 16;
    }
    insert(mark);
  }

  /// The message of a mark that stops `footprint`.
  std::optional<std::string> find(const Footprint& footprint) {
    const auto tree = by_range_.find(footprint.space);
    if (tree == by_range_.end()) return std::nullopt;
    std::optional<std::string> message;
    std::vector<const Mark*> expired;
    tree->second.any_of(footprint.range, [&](const IntervalTree::Entry& entry) {
      const Mark& mark = mark_of(entry);
      if (mark.memory.expired()) {
        expired.push_back(&mark);
      } else if (mark.cause != Cause::ReportedFault || footprint.mode != Mode::ReadWrite) {
        message = mark.message;
      }
      return message.has_value();
    });
    for (const Mark* mark : expired) erase(*mark);
    return message;
  }

  /// A strided write repairs only what the very same write has damaged.
  void clear(const Access& written) {
    if (written.pattern != 0) {
      const Key key = key_of(written);
      for (auto same = all_.find(key); same != all_.end(); same = all_.find(key)) {
        erase(same->second);
      }
      return;
    }
    for (const IntervalTree::Entry& entry : meeting(written)) {
      Mark rest = mark_of(entry);
      erase(mark_of(entry));
      rest.pattern = 0;
      for (const ByteRange part : outside(entry.range, written.range)) {
        rest.range = part;
        insert(rest);
      }
    }
  }

  void report(const Footprint& footprint, const void* queue) {
    for (const IntervalTree::Entry& entry : meeting(footprint)) {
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

  std::vector<IntervalTree::Entry> meeting(const Footprint& footprint) const {
    const auto tree = by_range_.find(footprint.space);
    if (tree == by_range_.end()) return {};
    return tree->second.meeting(footprint.range);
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
  std::map<const void*, IntervalTree> by_range_;  // By space.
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

/// Work that failed by reading marked bytes passes on the first cause, not a chain of them.
class DamagedInput : public DeviceError {
 public:
  DamagedInput(const std::string& device, const std::string& cause)
      : DeviceError(concat("cannot read memory on ", device,
                           " that a failed write left undefined; overwrite it first. The write ",
                           "failed with: ", cause)),
        cause_(cause) {}

  const char* cause() const { return cause_.what(); }

 private:
  std::runtime_error cause_;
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
  return damage().marks.find({footprint.space, footprint.range, Mode::Read}).has_value();
}

std::exception_ptr find_damage(std::span<const Access> accesses) {
  if (!any_marks.load()) return nullptr;
  const std::scoped_lock lock(damage().mutex);
  for (const Access& access : accesses) {
    if (!access.reads()) continue;
    if (const std::optional<std::string> cause = damage().marks.find(access)) {
      return std::make_exception_ptr(DamagedInput(access.memory->device.spec(), *cause));
    }
  }
  return nullptr;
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
    if (!writes_bytes(access) || (!access.is_essential && queue == nullptr)) continue;
    damage().marks.add(access.is_essential ? mark_for(access, failure)
                                           : mark_for(access, failure, Cause::Refusal, queue));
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

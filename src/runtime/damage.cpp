#include "runtime/damage.hpp"

#include <atomic>
#include <string>
#include <vector>

#include "devferry/error.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

struct Mark {
  std::weak_ptr<Memory> memory;
  const void* space;
  ByteRange range;
  std::uint64_t pattern;
  std::string cause;

  bool touches(const Access& access) const {
    return space == access.space && range.intersects(access.range) && !memory.expired();
  }
};

struct Marks {
  Mutex mutex;
  std::vector<Mark> all;
};

Marks& marks() {
  static Marks& instance = *new Marks;
  return instance;
}

std::atomic<bool> any_marks{false};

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

void clear(std::vector<Mark>& all, const Access& written) {
  std::vector<Mark> left;
  for (const Mark& mark : all) {
    if (mark.memory.expired()) continue;
    if (mark.touches(written) && written.pattern == 0) {
      for (const ByteRange rest : {ByteRange{mark.range.begin, written.range.begin},
                                   ByteRange{written.range.end, mark.range.end}}) {
        if (rest.size() > 0) left.push_back({mark.memory, mark.space, rest, 0, mark.cause});
      }
    } else if (!mark.touches(written) || mark.range != written.range ||
               mark.pattern != written.pattern) {
      left.push_back(mark);
    }
  }
  all = std::move(left);
}

}  // namespace

bool any_damage() { return any_marks.load(); }

std::exception_ptr find_damage(std::span<const Access> accesses) {
  if (!any_damage()) return nullptr;
  const std::scoped_lock lock(marks().mutex);
  for (const Access& access : accesses) {
    for (const Mark& mark : marks().all) {
      if (access.reads() && access.range.size() > 0 && mark.touches(access)) {
        return std::make_exception_ptr(DamagedInput(access.memory->device.spec(), mark.cause));
      }
    }
  }
  return nullptr;
}

void record_outcome(std::span<const Access> accesses, const std::exception_ptr& failure) {
  if (!failure && !any_damage()) return;
  const std::scoped_lock lock(marks().mutex);
  for (const Access& access : accesses) {
    if (!access.writes() || access.range.size() == 0) continue;
    clear(marks().all, access);
    if (failure) {
      const std::weak_ptr<Memory>& whole = access.memory->whole;
      marks().all.push_back({whole.expired() ? std::weak_ptr(access.memory) : whole, access.space,
                             access.range, access.pattern, cause_of(failure)});
    }
  }
  any_marks = !marks().all.empty();
}

}  // namespace devferry::detail

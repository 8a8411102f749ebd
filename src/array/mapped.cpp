#include "array/mapped.hpp"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <vector>

#include "array/route.hpp"
#include "hostcopy/hostcopy.hpp"
#include "support/fork.hpp"

namespace devferry::detail {
namespace {

/// Bytes of a buffer with a handle that a copy maps.
struct Mapping {
  const void* handle = nullptr;
  ByteRange range;
  bool writable = false;

  /// Bytes that are mapped for writing may not be mapped again, even to access other elements that
  /// lie between them. Two mappings for reading may not start at the same byte: a driver knows a
  /// mapping only by its address, and PoCL has crashed when two threads had the same one.
  bool excludes(const Mapping& other) const {
    return handle != nullptr && handle == other.handle && range.intersects(other.range) &&
           (writable || other.writable || range.begin == other.range.begin);
  }
};

/// Waits until no other thread has a mapping that excludes those of one copy, and keeps such
/// threads waiting for as long as it lives. It takes both sides at once, so that two copies never
/// wait for each other.
class MappingTurn {
 public:
  MappingTurn(const Mapping& dst, const Mapping& src) : sides_{dst, src} {
    if (!has_handle()) return;
    Turns& turns = current_turns();
    std::unique_lock lock(turns.mutex);
    turns.ended.wait(lock, [&] {
      return std::ranges::none_of(turns.all,
                                  [&](const MappingTurn* other) { return excludes(*other); });
    });
    turns.all.push_back(this);
  }

  ~MappingTurn() {
    if (!has_handle()) return;
    Turns& turns = current_turns();
    const std::scoped_lock lock(turns.mutex);
    std::erase(turns.all, this);
    turns.ended.notify_all();
  }

  MappingTurn(const MappingTurn&) = delete;
  MappingTurn& operator=(const MappingTurn&) = delete;

 private:
  struct Turns {
    Mutex mutex;  // Held only for bookkeeping.
    std::condition_variable_any ended;
    std::vector<const MappingTurn*> all;
  };

  // A forked child adds no turn while any of its parent's are listed, because those show that the
  // parent had opened the driver, which the child then cannot use.
  static Turns& current_turns() {
    static Turns& instance = *new Turns;
    return instance;
  }

  bool has_handle() const { return sides_[0].handle != nullptr || sides_[1].handle != nullptr; }

  bool excludes(const MappingTurn& other) const {
    return std::ranges::any_of(sides_, [&](const Mapping& side) {
      return side.excludes(other.sides_[0]) || side.excludes(other.sides_[1]);
    });
  }

  std::array<Mapping, 2> sides_;
};

Mapping mapping_of(const Memory& memory, Location start, std::int64_t nbytes, bool writable) {
  if (is_on_host(memory)) return {};
  return {start.handle, {start.offset, start.offset + nbytes}, writable};
}

/// Calls `use` with the host address of the byte `start`, mapping `nbytes` from there if need be.
void with_host_address(const Memory& memory, Location start, std::int64_t nbytes, bool writable,
                       FunctionRef<void(std::byte*)> use) {
  if (is_on_host(memory)) {
    use(start.address);
    return;
  }
  DeviceState& device = memory.device.state();
  device.with_borrowed_stream([&](BorrowedStream& borrowed) {
    use(device.context().map(borrowed.stream(), start, nbytes, writable).get());
  });
}

}  // namespace

void copy_on_host(const CopyPlan& plan, const Memory& dst, const Memory& src, Writing& writing) {
  const ByteRange written = plan.dst_span();
  const ByteRange read = plan.src_span();
  const Location to = dst.region.start + written.begin;
  const Location from = src.region.start + read.begin;
  CopyPlan relative = plan;
  relative.dst_offset -= written.begin;
  relative.src_offset -= read.begin;

  const auto run = [&](std::byte* out, const std::byte* in) {
    hostcopy::run(relative, out, in);
    writing.begin();
  };

  // A source and destination in the same buffer share one mapping, since theirs might overlap.
  if (!is_on_host(dst) && to.handle != nullptr && to.handle == from.handle) {
    const Location first = to.offset < from.offset ? to : from;
    const std::int64_t end = std::max(to.offset + written.size(), from.offset + read.size());
    const MappingTurn turn(mapping_of(dst, first, end - first.offset, true), {});
    with_host_address(dst, first, end - first.offset, true, [&](std::byte* both) {
      run(both + (to.offset - first.offset), both + (from.offset - first.offset));
    });
    return;
  }
  const MappingTurn turn(mapping_of(dst, to, written.size(), true),
                         mapping_of(src, from, read.size(), false));
  with_host_address(dst, to, written.size(), true, [&](std::byte* out) {
    with_host_address(src, from, read.size(), false, [&](const std::byte* in) { run(out, in); });
  });
}

}  // namespace devferry::detail

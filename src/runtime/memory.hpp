#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "devferry/buffer.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

class Exporter;

/// Where stored data was when it was saved. By name, since this process may know neither.
struct SavedPlacement {
  std::string device;
  std::string kind;
};

/// What a `Buffer` handle points to. Constant once it has been handed out.
struct Memory {
  Device device;
  Region region = {};
  std::int64_t nbytes = 0;
  MemoryKind kind = MemoryKind::Device;
  std::int64_t alignment = 0;
  bool readonly = false;
  /// Set where loading had to put the data elsewhere, so that saving it again changes nothing.
  std::shared_ptr<const SavedPlacement> displaced_from = nullptr;
  /// The outermost memory that this is a part of, if any.
  std::weak_ptr<Memory> whole = {};
  /// What the library that exported it has to be asked and told. Empty for devferry's own memory.
  std::vector<std::shared_ptr<const Exporter>> exporters = {};
};

/// Where memory starts, in a form that can be compared between buffers. Memory with an address is
/// in the null space, so separate imports of the same bytes are recognised.
struct Position {
  const void* space = nullptr;
  std::int64_t offset = 0;
};

inline Position position_of(const Memory& memory) {
  const Location& start = memory.region.start;
  if (start.address == nullptr) return {start.handle, start.offset};
  return {nullptr, reinterpret_cast<std::intptr_t>(start.address)};
}

/// Memory straight from the device. Throws `std::invalid_argument` for a kind that it lacks, and
/// `OutOfMemoryError` once waiting for pending work has not helped.
Region allocate_region(const Device& device, std::int64_t nbytes, MemoryKind kind);

/// The same without that wait.
Region allocate_region_now(const Device& device, std::int64_t nbytes, MemoryKind kind);

/// `allocate_region` as a buffer, for temporaries, which no placement or allocator has a say in.
Buffer allocate_buffer(const Device& device, std::int64_t nbytes, MemoryKind kind);

/// Throws `std::invalid_argument` unless `device` has `kind`.
void check_kind(const Device& device, MemoryKind kind);

/// A buffer over `nbytes` of `parent` from `offset`. It keeps `parent` alive: directly, or through
/// `keeper` if that is given.
Buffer sub_buffer(const Buffer& parent, std::int64_t offset, std::int64_t nbytes,
                  std::shared_ptr<const void> keeper = nullptr);

/// `imported` is new, and has not been handed out yet.
void make_read_only(const Buffer& imported);

/// `twin` is a new copy of `original`, and is saved as if it were where that one is.
void inherit_saved_placement(const Buffer& twin, const Buffer& original);

/// Throws `std::invalid_argument` unless `nbytes` at `pointer` could be real memory.
void check_pointer(const void* pointer, std::int64_t nbytes);

/// A buffer over someone else's memory, which `owner` keeps valid.
Buffer adopt_region(const Device& device, AdoptedRegion adopted, std::int64_t nbytes,
                    std::shared_ptr<const void> owner);

}  // namespace devferry::detail

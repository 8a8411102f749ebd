#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "devferry/buffer.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

class BlockSource;
class Exporter;

/// The device and memory kind that data was saved from. They are stored as names, because this
/// process may have neither.
struct SavedPlacement {
  std::string device;
  std::string kind;
};

/// The state behind a `Buffer` handle. It does not change once the buffer has been handed out.
struct Memory {
  Device device;
  Region region = {};
  std::int64_t nbytes = 0;
  MemoryKind kind = MemoryKind::Device;
  std::int64_t alignment = 0;
  bool readonly = false;
  /// The saved placement, if loading had to put the data somewhere else. Saving the data again then
  /// records the original placement.
  std::shared_ptr<const SavedPlacement> displaced_from = nullptr;
  /// For a sub-buffer, the outermost memory that contains it.
  std::weak_ptr<Memory> whole = {};
  /// The hooks of the library that exported the memory. Empty for devferry's own memory.
  std::vector<std::shared_ptr<const Exporter>> exporters = {};
  /// Work through this handle is not ordered with other libraries. See `without_sharers`.
  bool ignores_sharers = false;
  /// The bytes are not devferry's, and may outlive this buffer.
  bool is_imported = false;
};

/// Where memory starts, in a form that can be compared between buffers. `space` identifies an
/// address space. It is null for all memory that has an address, so that separate imports of the
/// same bytes are recognised, even through two mappings. For other memory it is the handle.
struct Position {
  const void* space = nullptr;
  std::int64_t offset = 0;
};

inline Position position_of(const Memory& memory) {
  const Location& start = memory.region.start;
  if (start.address == nullptr) return {start.handle, start.offset};
  return {nullptr, reinterpret_cast<std::intptr_t>(start.address) + memory.region.mirror_shift};
}

/// Like `Buffer::pointer`, for code that keeps the address within devferry.
inline std::byte* address_of(const Buffer& buffer) { return buffer.memory()->region.start.address; }

/// Allocates from `pool`, or else from the device's own cache. Throws `std::invalid_argument` for a
/// kind that the device lacks. If memory runs out, it frees the held blocks and waits for pending
/// work, and retries after each step. Then it throws `OutOfMemoryError`.
Region allocate_region(const Device& device, std::int64_t nbytes, MemoryKind kind,
                       BlockSource* pool = nullptr);

/// A buffer over the first `nbytes` of a region from `allocate_region`.
Buffer own_region(const Device& device, Region region, std::int64_t nbytes, MemoryKind kind);

/// Like `allocate_region`, but returns a buffer. Used for temporaries, which ignore placements and
/// allocators.
Buffer allocate_buffer(const Device& device, std::int64_t nbytes, MemoryKind kind);

/// Throws `std::invalid_argument` unless `device` has `kind`.
void check_kind(const Device& device, MemoryKind kind);

/// A buffer over `nbytes` of `parent` from `offset`. It keeps `parent` alive: directly, or through
/// `keeper` if that is given.
Buffer sub_buffer(const Buffer& parent, std::int64_t offset, std::int64_t nbytes,
                  std::shared_ptr<const void> keeper = nullptr);

/// Marks `imported` as read-only. It must be new and not yet shared.
void make_read_only(const Buffer& imported);

/// The same bytes, for a library that has no read-only arrays and so refuses to import one.
Buffer without_readonly_mark(const Buffer& buffer);

/// Gives `twin`, a new copy of `original`, the placement that `original` was displaced from, if
/// any, so that both are saved with it.
void inherit_saved_placement(const Buffer& twin, const Buffer& original);

/// Throws `std::invalid_argument` unless `nbytes` at `pointer` could be real memory.
void check_pointer(const void* pointer, std::int64_t nbytes);

/// Wraps memory that devferry did not allocate. `owner` keeps the memory valid.
Buffer adopt_region(const Device& device, AdoptedRegion adopted, std::int64_t nbytes,
                    std::shared_ptr<const void> owner);

}  // namespace devferry::detail

#pragma once

// Arrays to one block of host memory and back: what `pack` and `unpack` do with their data.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "devferry/array.hpp"
#include "runtime/memory.hpp"
#include "serial/packing/packer.hpp"

namespace devferry::detail {

/// How to give one storage a buffer again. The storages lie side by side in the payload.
struct StoredBuffer {
  std::int64_t nbytes = 0;
  std::int64_t lead = 0;
  std::int64_t alignment = 0;
  SavedPlacement place;
  bool is_wanted = true;  ///< `restore_snapshot` passes over the others.
};

struct Snapshot {
  Buffer payload;  ///< On `cpu`.
  std::vector<StoredBuffer> buffers;
  std::vector<PackedView> views;  ///< Their layouts count the lead.
};

/// Taken after pending writes.
Snapshot take_snapshot(std::span<const Array> arrays);

/// New buffers with the payload's bytes. With a queue in `placement` the copies are only enqueued.
/// Adds to `warnings` if a saved device or kind is missing. Throws `FormatError` if the sizes do
/// not add up.
std::vector<Buffer> restore_snapshot(const Buffer& payload, std::span<const StoredBuffer> stored,
                                     const Placement& placement,
                                     std::vector<std::string>& warnings);

}  // namespace devferry::detail

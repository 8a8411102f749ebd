#pragma once

// Copies arrays into one block of host memory and back. This is the data movement behind `pack` and
// `unpack`.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "devferry/array.hpp"
#include "runtime/memory.hpp"
#include "serial/packing/packer.hpp"

namespace devferry::detail {

/// Describes how to recreate the buffer for one storage. The storages lie back to back in the
/// payload.
struct StoredBuffer {
  std::int64_t nbytes = 0;
  std::int64_t padding_before = 0;
  std::int64_t alignment = 0;
  SavedPlacement place;
  bool is_wanted = true;  ///< If false, `restore_snapshot` skips this buffer.
};

struct Snapshot {
  Buffer payload;  ///< On `cpu`.
  std::vector<StoredBuffer> buffers;
  std::vector<PackedView> views;  ///< Their offsets include the alignment padding.
};

/// Describes a buffer for each storage of `packing`, and moves its views past any padding.
std::vector<StoredBuffer> describe_storages(std::span<const Array> arrays, Packing& packing);

/// Copies the arrays once pending writes to them have finished.
Snapshot take_snapshot(std::span<const Array> arrays);

/// Allocates new buffers and copies the payload into them. If `placement` has a queue, the copies
/// are only enqueued. Adds to `warnings` if a saved device or memory kind is unavailable. Throws
/// `FormatError` if the sizes do not add up to the payload's size.
std::vector<Buffer> restore_snapshot(const Buffer& payload, std::span<const StoredBuffer> stored,
                                     const Placement& placement,
                                     std::vector<std::string>& warnings);

}  // namespace devferry::detail

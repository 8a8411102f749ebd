#pragma once

// What a `Shared` stands for. Its description lies in a shared block too, so that a token and the
// reply to it stay small however many arrays there are.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "devferry/array.hpp"
#include "runtime/shareable/segment.hpp"
#include "serial/packing/packer.hpp"

namespace devferry::detail {

/// The bytes of one `Buffer`, and how to open them.
struct SharedBuffer {
  std::optional<std::size_t> block = std::nullopt;  ///< An index, unless the buffer is empty.
  std::int64_t offset = 0;                          ///< From the start of the block.
  std::int64_t nbytes = 0;
  /// A spec. In a GPU's segment only its back end counts, since processes number GPUs differently.
  std::string device = {};
  MemoryKind kind = MemoryKind::Device;
  bool readonly = false;
  std::int64_t alignment = 0;

  friend auto operator<=>(const SharedBuffer&, const SharedBuffer&) = default;
};

struct SharedContents {
  std::vector<Hold> blocks;
  std::vector<SharedBuffer> buffers;
  std::vector<PackedView> views;  ///< One for each array. A view's `storage` is its buffer.
  std::string metadata;

  /// The block that has all of the above, encoded.
  std::optional<Hold> description;
  std::int64_t description_bytes = 0;
  std::uint32_t description_crc = 0;
};

/// Writes the description of `contents` to a new block.
void write_description(SharedContents& contents);

/// Reads a description, and takes hold of its blocks. `segments` has a hold in each of their
/// segments, and starts with that of the description. Throws `FormatError` if it was overwritten.
SharedContents read_description(std::span<const Hold> segments, std::int64_t nbytes,
                                std::uint32_t crc);

}  // namespace devferry::detail

#pragma once

// Parses safetensors headers. These are pure functions of bytes: they accept any
// input, allocate memory in proportion to its size, and throw only `FormatError`.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "devferry/checkpoint.hpp"
#include "runtime/memory.hpp"
#include "serial/format/format.hpp"

namespace devferry::detail {

struct StoredTensor {
  std::string name;
  const StandardType* type = nullptr;
  Dims shape = {};
  ByteRange bytes = {};         ///< The tensor's range in the file.
  std::size_t first_block = 0;  ///< The index of its first checksum in `Header::checksums`.
  std::size_t place = 0;        ///< An index into `Header::places`, unless that is empty.
  /// The `axis_order_of` the array that it was saved from. Any further axis holds an element's
  /// bytes.
  Dims axis_order = {};
};

/// An array or a kernel in the saved tree.
struct StoredLeaf {
  enum class Role : std::uint8_t { Array, Code };

  Role role = Role::Array;
  std::size_t tensor = 0;
  DType dtype;
  Layout layout;          ///< Relative to the tensor's bytes, and checked to be in bounds.
  std::size_t ordinal;    ///< The leaf's position among all leaves of the tree.
  std::string name = {};  ///< The dotted path from the root of the tree.
  std::size_t shard = 0;
};

/// What a file, or a set of shards, holds.
struct Contents {
  Tree tree;  ///< Has null where each of `leaves` belongs.
  std::vector<StoredLeaf> leaves;
  Metadata metadata;
  /// What the Python package recorded about the tree's objects. Null if there is nothing.
  Tree notes;
};

/// Pairs the leaves of `Contents::tree` with `Contents::leaves`.
class LeafCursor {
 public:
  explicit LeafCursor(const std::vector<StoredLeaf>& leaves) : rest_(leaves) {}

  /// Call it for each leaf of the tree, in order. Null for a plain value.
  const StoredLeaf* next() {
    const bool is_stored = !rest_.empty() && rest_.front().ordinal == ordinal_;
    ++ordinal_;
    return is_stored ? std::exchange(rest_, rest_.subspan(1)).data() : nullptr;
  }

 private:
  std::span<const StoredLeaf> rest_;
  std::size_t ordinal_ = 0;
};

struct Header {
  /// In the order that the header lists them. Together they cover exactly the rest of the file.
  std::vector<StoredTensor> tensors;
  std::vector<SavedPlacement> places;
  std::int64_t block_bytes = 0;  ///< 0 in a file that has no checksums.
  std::string checksums;         ///< The checksums of all blocks, as hexadecimal digits.
  std::string seal;              ///< The header's own checksum, if it has a valid one.
  Contents contents;
  /// In the first file of a set of shards: the tree of the whole set, with null for each array.
  std::optional<Tree> whole_tree;
};

/// How many bytes from the start of a file `head_length` and `is_json` look at.
inline constexpr std::int64_t kSniffBytes = 512;

/// The file offset at which the header ends. If the file is not in safetensors format, the error
/// says what kind of file it is.
std::int64_t head_length(std::string_view start, std::int64_t file_size);

/// `head` is the file up to `head_length`. Without `verify`, a header of devferry's that fails its
/// checksum is read as another program's.
Header parse_header(std::string_view head, std::int64_t file_size, bool verify = true);

}  // namespace devferry::detail

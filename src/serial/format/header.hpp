#pragma once

// Parses safetensors headers and shard indexes. These are pure functions of bytes: they accept any
// input, allocate memory in proportion to its size, and throw only `FormatError`.

#include <cstddef>
#include <cstdint>
#include <optional>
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
};

/// An array or a kernel in the saved tree.
struct StoredLeaf {
  /// `SubByte` is a tensor whose elements are smaller than a byte. It is described as an array of
  /// its bytes.
  enum class Role : std::uint8_t { Array, Code, SubByte };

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
};

struct Header {
  /// In the order that the header lists them. Together they cover exactly the rest of the file.
  std::vector<StoredTensor> tensors;
  std::vector<SavedPlacement> places;
  std::int64_t block_bytes = 0;  ///< 0 in a file that has no checksums.
  std::string checksums;         ///< The checksums of all blocks, as hexadecimal digits.
  Contents contents;
};

/// How many bytes from the start of a file `head_length` and `is_json` need.
inline constexpr std::int64_t kSniffBytes = 512;

/// The file offset at which the header ends. If the file is not in safetensors format, the error
/// says what kind of file it is.
std::int64_t head_length(std::string_view start, std::int64_t file_size);

/// `head` is the file up to `head_length`.
Header parse_header(std::string_view head, std::int64_t file_size);

/// Whether a file could be a shard index.
bool is_json(std::string_view start);

/// Returns pairs of a tensor's name and its shard's file name. File names are relative, and never
/// point outside the index's folder.
std::vector<std::pair<std::string, std::string>> parse_shard_index(std::string_view text);

}  // namespace devferry::detail

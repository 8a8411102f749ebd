#pragma once

// Reads the header of a safetensors file, and a shard index. These are pure functions of bytes:
// they accept any input, allocate in proportion to it, and throw only `FormatError`.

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
  const TensorType* type = nullptr;
  Dims shape = {};
  ByteRange bytes = {};         ///< In the file.
  std::size_t first_block = 0;  ///< Among the file's checksums.
  std::size_t place = 0;        ///< Among the header's places, if it has any.
};

/// An array or a kernel of the tree.
struct StoredLeaf {
  /// `SubByte` is a tensor whose elements are less than a byte, described as its bytes.
  enum class Role : std::uint8_t { Array, Code, SubByte };

  Role role = Role::Array;
  std::size_t tensor = 0;
  DType dtype;
  Layout layout;          ///< Within the tensor's bytes, and known to stay there.
  std::size_t ordinal;    ///< Among all leaves of the tree.
  std::string name = {};  ///< Dotted.
  std::size_t shard = 0;
};

/// What a file, or a set of shards, holds.
struct Contents {
  Tree tree;  ///< With null in the place of each of `leaves`.
  std::vector<StoredLeaf> leaves;
  Metadata metadata;
};

struct Header {
  /// In the header's order. They cover the rest of the file exactly.
  std::vector<StoredTensor> tensors;
  std::vector<SavedPlacement> places;
  std::int64_t block_bytes = 0;  ///< 0 in a file that has no checksums.
  std::string checksums;         ///< As digits.
  Contents contents;
};

/// How much of a file's start `head_length` and `is_json` want to see.
inline constexpr std::int64_t kSniffBytes = 512;

/// Where the header ends. For a file that is not safetensors, the error says what it is.
std::int64_t head_length(std::string_view start, std::int64_t file_size);

/// `head` is the file up to `head_length`.
Header parse_header(std::string_view head, std::int64_t file_size);

/// Whether a file could be a shard index.
bool is_json(std::string_view start);

/// Each tensor's name with that of its file, which is relative and never leads upwards.
std::vector<std::pair<std::string, std::string>> parse_shard_index(std::string_view text);

}  // namespace devferry::detail

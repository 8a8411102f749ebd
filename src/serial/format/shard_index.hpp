#pragma once

// Reads and writes the index of a sharded model. Like the parser of headers, this one accepts any
// input and throws only `FormatError`.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace devferry::detail {

struct ShardIndex {
  /// Each tensor's name and its file. File names never point outside the index's folder.
  std::vector<std::pair<std::string, std::string>> weight_map;
  /// The bytes of all tensors, if the index has that as an integer.
  std::optional<std::int64_t> total_size;
  /// Each file's `Header::seal`. Empty unless `save` wrote the index.
  std::map<std::string, std::string> seals;
  /// Whether devferry wrote it, by `save` or by an export.
  bool is_own = false;
};

/// Whether a file could be a shard index, going by its first bytes.
bool is_json(std::string_view start);

ShardIndex parse_shard_index(std::string_view text);

/// The text has no whitespace, so that any changed byte changes its meaning.
std::string to_json(const ShardIndex& index);

}  // namespace devferry::detail

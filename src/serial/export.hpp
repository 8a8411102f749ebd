#pragma once

// Rewrites a checkpoint as plain safetensors files, in bounded memory.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "devferry/checkpoint.hpp"

namespace devferry::detail {

struct ExportOptions {
  /// If this is one branch of the tree, the names start below it.
  std::optional<std::vector<std::string>> select = std::nullopt;
  std::optional<DType> dtype = std::nullopt;
  std::optional<std::int64_t> max_shard_size = std::nullopt;
  bool verify = true;
  Progress progress = nullptr;
};

struct Exported {
  std::size_t tensors = 0;
  std::size_t files = 0;
  std::int64_t nbytes = 0;            ///< Of the tensors' data.
  std::vector<std::string> left_out;  ///< The leaves that are not arrays.
};

/// Writes every array as a tensor of its own. `to` is a file if it ends in ".safetensors", and
/// otherwise a folder. Throws `TypeError` for a dtype that safetensors lacks.
Exported export_plain(Store& source_store, const std::filesystem::path& from, Store& store,
                      const std::filesystem::path& to, const ExportOptions& options);

}  // namespace devferry::detail

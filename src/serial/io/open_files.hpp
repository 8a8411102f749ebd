#pragma once

// The open files that a checkpoint is read from: a single file, the shards of a model, or the files
// of several ranks.

#include <filesystem>
#include <memory>
#include <vector>

#include "serial/io/shard_file.hpp"

namespace devferry::detail {

using ShardFiles = std::vector<std::shared_ptr<const ShardFile>>;

struct OpenFiles {
  /// What `StoredLeaf::shard` refers to. If the first has an assembly, the rest are among its
  /// files.
  ShardFiles shards;
  Contents contents;

  /// Every real file of the checkpoint. Opens those that have not been needed yet.
  ShardFiles all_files() const;
};

/// `path` is a safetensors file, a shard index, a manifest, or a folder that contains one of these.
OpenFiles open_files(Store& store, const std::filesystem::path& path, bool verify);

}  // namespace devferry::detail

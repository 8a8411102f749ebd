#pragma once

// Opens the folders that several ranks write: devferry's own, and those of the Hugging Face writer
// of `torch.distributed.checkpoint`.

#include <filesystem>
#include <string>
#include <vector>

#include "serial/format/sharded_manifest.hpp"
#include "serial/io/open_files.hpp"

namespace devferry::detail {

/// `start` holds any of the file's first bytes that have been read already.
ShardedManifest read_sharded_manifest(const InputFile& file, std::string start, bool verify);

OpenFiles open_sharded(Store& store, const InputFile& manifest_file, ShardedManifest manifest,
                       bool verify);

/// Whether the names in a folder include PyTorch's files of ranks, and no model beside them.
bool has_only_torch_shards(const std::vector<std::string>& names);

/// `names` are those in `folder`.
OpenFiles open_torch_shards(Store& store, const std::filesystem::path& folder,
                            std::vector<std::string> names, bool verify);

}  // namespace devferry::detail

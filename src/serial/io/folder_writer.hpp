#pragma once

// Replaces the model in a folder whole or not at all, and leaves the folder's other files alone.
//
// Readers follow the index, so replacing the index is the commit. Until then the old shards must
// stay, so new ones whose names are taken get a number before their suffix. Where the store has
// hard links, they then get their usual names through a second index.

#include <filesystem>
#include <span>

#include "serial/format/header_writer.hpp"

namespace devferry::detail {

/// Writes numbered files and their index. The last report of progress can still cancel that.
void replace_with_shards(Store& store, const std::filesystem::path& folder,
                         std::span<PlannedFile> shards, bool durable, const Progress& progress);

/// Writes `model.safetensors`, and then removes any shards.
void replace_with_one_file(Store& store, const std::filesystem::path& folder, PlannedFile& file,
                           bool durable, const Progress& progress);

}  // namespace devferry::detail

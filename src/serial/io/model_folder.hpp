#pragma once

// Finds the file to read in a folder that holds a model.

#include <filesystem>
#include <string>
#include <vector>

#include "serial/format/shard_index.hpp"
#include "serial/io/input_file.hpp"

namespace devferry::detail {

inline constexpr const char* kModelName = "model.safetensors";
inline constexpr const char* kIndexName = "model.safetensors.index.json";

/// `start` holds any of the file's first bytes that have been read already.
ShardIndex read_index(const InputFile& file, std::string start = {});

/// The shard index among `names`, else the safetensors file. If there are several, "model" wins.
std::filesystem::path find_in_folder(Store& store, const std::filesystem::path& folder,
                                     std::vector<std::string> names);

}  // namespace devferry::detail

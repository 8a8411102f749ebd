#pragma once

// The names in a folder that holds a checkpoint, and which of its files to read.

#include <filesystem>
#include <string>
#include <vector>

#include "serial/format/shard_index.hpp"
#include "serial/io/input_file.hpp"

namespace devferry::detail {

inline constexpr const char* kModelName = "model.safetensors";
inline constexpr const char* kIndexName = "model.safetensors.index.json";
/// Marks a folder in the format of `torch.distributed.checkpoint`'s own writer.
inline constexpr const char* kTorchMetadataName = ".metadata";

/// Matches a file's name piece by piece.
class NameScanner {
 public:
  explicit NameScanner(std::string_view name) : rest_(name) {}

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  bool take_digits(std::size_t least, std::string_view digits = "0123456789") {
    const std::string_view number = rest_.substr(0, rest_.find_first_not_of(digits));
    return number.size() >= least && take(number);
  }

  bool is(std::string_view text) const { return rest_ == text; }

 private:
  std::string_view rest_;
};

/// `start` holds any of the file's first bytes that have been read already.
ShardIndex read_index(const InputFile& file, std::string start = {});

/// A name for the file that one rank writes. Part of it is random, so that no other save has it.
std::string new_rank_file_name(std::size_t rank, std::size_t ranks);
bool is_rank_file_name(std::string_view name);

/// Pads a number with zeros, as the names of files have it.
std::string with_digits(std::uint64_t number, std::size_t least);

/// The manifest or shard index among `names`, else the safetensors file. If there are several,
/// "model" wins.
std::filesystem::path find_in_folder(Store& store, const std::filesystem::path& folder,
                                     std::vector<std::string> names);

}  // namespace devferry::detail

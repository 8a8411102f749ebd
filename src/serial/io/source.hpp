#pragma once

// The open files behind `load` and `open`: one, or the shards of a model.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "serial/format/header.hpp"
#include "serial/io/file.hpp"

namespace devferry::detail {

struct Shard {
  InputFile file;
  Header header;  ///< Its contents have moved to the `Source`.

  /// The bytes that have to be read in order to verify `wanted` of a tensor.
  ByteRange whole_blocks(std::size_t tensor, ByteRange wanted) const;

  /// Checks whole blocks of a tensor from its byte `begin`, if the file has checksums.
  void verify(std::size_t tensor, std::int64_t begin, std::span<const std::byte> bytes) const;

  /// Reads whole blocks of a tensor, and verifies them.
  void read(std::size_t tensor, ByteRange blocks, std::byte* out) const;

  /// A buffer for a tensor's data, placed as it was saved unless `placement` says otherwise.
  Buffer allocate(std::size_t tensor, std::int64_t nbytes, const Placement& placement,
                  const std::function<void(const std::string&)>& warn) const;

  /// Throws `FormatError` for a leaf that no array can hold.
  void check_whole_bytes(const StoredLeaf& leaf) const;
};

struct Source {
  std::vector<Shard> shards;
  Contents contents;
};

/// `path` is a safetensors file, a shard index, or a folder that has one of those.
Source open_source(const std::filesystem::path& path);

/// Reads every tensor, and checks those that have checksums.
void verify(const Source& source, const Progress& progress);

}  // namespace devferry::detail

#pragma once

// The open files that `load` and `open` read from: a single file, or the shards of a model.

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
  Header header;  ///< `header.contents` has been moved to the `Source`.

  /// Widens the range `wanted` of a tensor to whole blocks, which have to be read in order to
  /// verify it.
  ByteRange whole_blocks(std::size_t tensor, ByteRange wanted) const;

  /// Verifies whole blocks of a tensor, starting at its byte `begin`, if the file has checksums.
  void verify(std::size_t tensor, std::int64_t begin, std::span<const std::byte> bytes) const;

  /// Reads whole blocks of a tensor, and verifies them.
  void read(std::size_t tensor, ByteRange blocks, std::byte* out) const;

  /// A buffer for a tensor's data, placed as it was saved unless `placement` says otherwise.
  Buffer allocate(std::size_t tensor, std::int64_t nbytes, const Placement& placement,
                  const std::function<void(const std::string&)>& warn) const;

  /// Throws `FormatError` if the leaf's elements are smaller than a byte, which no array can hold.
  void check_whole_bytes(const StoredLeaf& leaf) const;
};

struct Source {
  std::vector<Shard> shards;
  Contents contents;
};

/// `path` is a safetensors file, a shard index, or a folder that contains either.
Source open_source(const std::filesystem::path& path);

/// Reads every tensor, and checks those that have checksums.
void verify(const Source& source, const Progress& progress);

}  // namespace devferry::detail

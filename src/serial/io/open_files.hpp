#pragma once

// The open files that a checkpoint is read from: a single file, or the shards of a model.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "serial/format/header.hpp"
#include "serial/io/input_file.hpp"

namespace devferry::detail {

struct Shard {
  InputFile file;
  /// `header.contents` has been moved to the `OpenFiles`. `header.block_bytes` is 0 if the file is
  /// not to be verified.
  Header header;

  /// Widens the range `wanted` of a tensor to whole blocks, which have to be read in order to
  /// verify it.
  ByteRange whole_blocks(std::size_t tensor, ByteRange wanted) const;

  /// Verifies whole blocks of a tensor, starting at its byte `begin`, if the file has checksums.
  void verify(std::size_t tensor, std::int64_t begin, std::span<const std::byte> bytes) const;

  /// A buffer for a tensor's data, placed as it was saved unless `placement` says otherwise.
  Buffer allocate(std::size_t tensor, std::int64_t nbytes, const Placement& placement,
                  const std::function<void(const std::string&)>& warn) const;
};

struct OpenFiles {
  std::vector<Shard> shards;
  Contents contents;
};

/// `path` is a safetensors file, a shard index, or a folder that contains either.
OpenFiles open_files(Store& store, const std::filesystem::path& path, bool verify);

}  // namespace devferry::detail

#pragma once

// One open safetensors file of a checkpoint.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "serial/format/header.hpp"
#include "serial/io/input_file.hpp"

namespace devferry::detail {

class Assembly;

struct ShardFile {
  InputFile file;
  /// `header.block_bytes` is 0 if the file is not to be verified.
  Header header;
  /// If set, there is no such file: its tensors are put together from the boxes in other files.
  std::shared_ptr<const Assembly> assembly = nullptr;

  /// Widens the range `wanted` of a tensor to whole blocks, which have to be read in order to
  /// verify it.
  ByteRange whole_blocks(std::size_t tensor, ByteRange wanted) const;

  /// Verifies whole blocks of a tensor, starting at its byte `begin`, if the file has checksums.
  void verify(std::size_t tensor, std::int64_t begin, std::span<const std::byte> bytes) const;

  /// A buffer for a tensor's data, placed as it was saved unless `placement` says otherwise.
  Buffer allocate(std::size_t tensor, std::int64_t nbytes, const Placement& placement,
                  const std::function<void(const std::string&)>& warn) const;
};

/// Whether checksums show that two arrays, each in a real file, have different values.
bool differ_by_checksums(const ShardFile& file_a, const StoredLeaf& a, const ShardFile& file_b,
                         const StoredLeaf& b);

/// Reads enough to recognize a file. From a remote store, that includes most headers, which saves
/// a round trip.
std::string sniff(const InputFile& file);

/// Reads the header. `start` is what `sniff` gave, or empty.
ShardFile open_shard(InputFile file, bool verify, std::string start = {});

}  // namespace devferry::detail

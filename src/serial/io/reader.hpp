#pragma once

// The one reader behind `load`, `load_into`, `read_into`, `verify` and `export`. It cuts what is
// wanted into requests that suit the storage, verifies each block, and converts and places the
// elements as they arrive.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "devferry/array.hpp"
#include "serial/io/open_files.hpp"

namespace devferry::detail {

/// Elements of a stored tensor, and where they go.
struct Read {
  const ShardFile* shard = nullptr;
  std::size_t tensor = 0;
  DType dtype;
  Layout stored;  ///< Relative to the tensor's bytes.
  /// Has the same shape, and a type that the caller has checked. Without it, the elements are only
  /// verified, and left in the page cache.
  std::optional<Array> dst = std::nullopt;
  /// Whether `dst` is new memory that is dropped after a failure. It may then receive bytes before
  /// they are verified, and the padding inside its elements is written too.
  bool is_fresh = false;
};

/// Destinations that are not fresh may share memory, and then hold what the last read gave them.
void read_all(std::vector<Read> reads, const Progress& progress);

/// Reads every tensor, and checks those that have checksums.
void verify(const OpenFiles& files, const Progress& progress);

}  // namespace devferry::detail

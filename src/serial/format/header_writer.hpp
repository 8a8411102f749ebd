#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "devferry/checkpoint.hpp"

namespace devferry::detail {

struct PlannedTensor {
  Array bytes;                   ///< See `Storage::bytes`.
  std::size_t checksums_at = 0;  ///< The offset of its checksums in `PlannedFile::head`.
};

/// The complete plan for a checkpoint file, made before any data is read or written.
struct PlannedFile {
  /// The length prefix and the header, with space reserved for the checksums.
  std::string head;
  std::int64_t block_bytes = 0;
  std::int64_t data_bytes = 0;
  /// In file order. They refer to the tree's memory, so the tree must outlive them.
  std::vector<PlannedTensor> tensors;
};

/// Throws `std::invalid_argument` for anything that the format cannot store.
PlannedFile plan_file(const Tree& tree, const Metadata& metadata);

}  // namespace devferry::detail

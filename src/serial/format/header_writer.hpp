#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "devferry/checkpoint.hpp"

namespace devferry::detail {

struct PlannedTensor {
  Array bytes;                   ///< As in `Storage`.
  std::size_t checksums_at = 0;  ///< In the head.
};

/// A checkpoint with everything decided, and nothing read or written.
struct PlannedFile {
  /// The length and the header, with room for the checksums.
  std::string head;
  std::int64_t block_bytes = 0;
  std::int64_t data_bytes = 0;
  /// In the file's order. They borrow from the tree.
  std::vector<PlannedTensor> tensors;
};

/// Throws `std::invalid_argument` for whatever the format cannot hold.
PlannedFile plan_file(const Tree& tree, const Metadata& metadata);

}  // namespace devferry::detail

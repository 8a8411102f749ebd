#pragma once

// The kernel that runs many small copies in one launch. Each block looks up its part of one copy in
// a table, and moves that part with the gather's loop.

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "array/copy_kernel_source.hpp"

namespace devferry::detail {

/// Everything that the kernel's source depends on.
struct BatchKernelForm {
  std::optional<Conversion> conversion;
  std::int64_t memories = 0;

  /// It is unique to the form.
  std::string describe() const;

  /// The entry point is "dv_copy". It takes the index of its first `BatchedBlock`, the table, and
  /// then the memories. It is correct with any number of threads in a block.
  std::string source(const Dialect& dialect) const;
};

/// The table starts with one of these for each block.
struct BatchedBlock {
  static constexpr std::int64_t kMaxWords = 4 * kCopyBlockSize;

  std::uint64_t copy = 0;  ///< The offset of its `BatchedCopy` in the table.
  std::uint32_t first_word = 0;
  std::uint32_t last_word = 0;
};

struct BatchedCopy {
  static constexpr std::size_t kCapacity = 6;

  std::int64_t dst_offset = 0;
  std::int64_t src_offset = 0;
  std::uint32_t dst_memory = 0;
  std::uint32_t src_memory = 0;
  std::uint32_t word = 0;  ///< The size of a word in the destination.
  std::int32_t end = 0;
  std::array<CopyLoop, kCapacity> loops = {};  ///< Over the words, innermost first.
};

}  // namespace devferry::detail

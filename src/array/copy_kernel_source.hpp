#pragma once

// The generated copy kernels. Extents and strides are arguments, not constants, so that a few
// kernels serve every layout. Each keeps several loads in flight per thread, since a GPU needs
// that to reach its bandwidth, and none divides.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/backend.hpp"

namespace devferry::detail {

/// Kernels are written for blocks of this many threads, and are still right with fewer.
inline constexpr std::int64_t kCopyBlockSize = 256;
inline constexpr std::int64_t kGatherWordsPerThread = 4;

/// Everything that a kernel's source depends on.
struct CopyKernelForm {
  enum class Method : std::uint8_t {
    Gather,        ///< Word by word, in the destination's order.
    Tiled,         ///< A transpose through shared memory, so that both sides are coalesced.
    Interleave,    ///< A few planes into one run of pixels.
    Deinterleave,  ///< The reverse.
  };

  Method method = Method::Gather;
  std::int64_t item = 1;  ///< The bytes that stay together.
  std::int64_t word = 1;  ///< The bytes of one access: `item` times a power of two, up to 16.
  std::int64_t channels = 0;
  /// A tile's sides along the destination and the source, in cells. A cell is a square of items
  /// whose side is one word, and one thread transposes it in registers.
  std::int64_t tile_x = 0;
  std::int64_t tile_y = 0;

  /// Such as "gather/scatter of 4-byte words". Different forms have different descriptions.
  std::string describe() const;

  /// With the entry point "dv_copy", which takes the destination, the source and `CopyLoops`.
  std::string source(const Dialect& dialect) const;
};

/// An index is divided by `extent` as `(high32(index * multiplier) + index) >> shift`, which is
/// exact below 2^31.
struct CopyLoop {
  std::int64_t dst_stride = 0;
  std::int64_t src_stride = 0;
  std::uint32_t extent = 1;
  std::uint32_t multiplier = 0;
  std::uint32_t shift = 0;
  std::uint32_t padding = 0;
};

/// Fits the 1 KiB of arguments that every OpenCL device allows.
struct CopyLoops {
  static constexpr std::size_t kCapacity = 24;

  std::int64_t dst_offset = 0;
  std::int64_t src_offset = 0;
  /// Between the words that a thread reads or writes together: the rows of a cell, or the planes.
  std::int64_t dst_step = 0;
  std::int64_t src_step = 0;
  std::uint32_t x_count = 1;  ///< Of words; of cells along x; or of words in a plane.
  std::uint32_t y_count = 1;
  /// `loops[0, x_end)` number the cells along x, and `[x_end, y_end)` those along y. The rest
  /// number the blocks, or the words of a gather. Each group is innermost first.
  std::int32_t x_end = 0;
  std::int32_t y_end = 0;
  std::int32_t end = 0;
  std::int32_t padding = 0;
  std::array<CopyLoop, kCapacity> loops = {};
};

}  // namespace devferry::detail

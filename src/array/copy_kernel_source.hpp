#pragma once

// The generated copy kernels. Extents and strides are arguments, not constants, so that a few
// kernels serve every layout. Each kernel keeps several loads in flight per thread, which a GPU
// needs to reach its bandwidth. Indices are computed without division instructions.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/backend.hpp"

namespace devferry::detail {

/// Kernels are written for blocks of this many threads, but are also correct with fewer.
inline constexpr std::int64_t kCopyBlockSize = 256;
inline constexpr std::int64_t kGatherWordsPerThread = 4;
/// The longest value that a fill kernel takes.
inline constexpr std::int64_t kMaxFillBytes = 32;

/// Everything that a kernel's source depends on.
struct CopyKernelForm {
  enum class Method : std::uint8_t {
    Gather,        ///< Word by word, in the destination's order.
    Tiled,         ///< A transpose through shared memory, so that both sides are coalesced.
    Interleave,    ///< Interleaves a few planes into contiguous pixels.
    Deinterleave,  ///< Splits contiguous pixels into a few planes.
    Fill,          ///< Repeats a value along contiguous rows, which may start anywhere.
  };

  Method method = Method::Gather;
  std::int64_t item = 1;  ///< The size of the unit that is moved without being split, in bytes.
  /// The size of one load or store: `item` times a power of two, up to 16 bytes.
  std::int64_t word = 1;
  std::int64_t channels = 0;
  /// The size of a tile along the destination and along the source, in cells. A cell is a square of
  /// items, one word on each side, that one thread transposes in registers.
  std::int64_t tile_x = 0;
  std::int64_t tile_y = 0;

  /// A description such as "gather/scatter of 4-byte words". It is unique to the form.
  std::string describe() const;

  /// The number of words that each thread stores, if the loops iterate over words. It is 0 if they
  /// iterate over blocks.
  std::int64_t words_per_thread() const;

  /// The kernel's source. Its entry point is "dv_copy", which takes the destination, the source and
  /// a `CopyLoops`. A fill ignores the source.
  std::string source(const Dialect& dialect) const;
};

/// One loop of a copy kernel. The kernel divides an index by `extent` by computing
/// `(high32(index * multiplier) + index) >> shift`, which is exact for indices below 2^31.
struct CopyLoop {
  std::int64_t dst_stride = 0;
  std::int64_t src_stride = 0;
  std::uint32_t extent = 1;
  std::uint32_t multiplier = 0;
  std::uint32_t shift = 0;
  std::uint32_t padding = 0;
};

/// The value of a fill, repeated so that a word can be read at any position within the value.
struct FillPattern {
  CopyLoop period = {};  ///< Its extent is the size of the value.
  std::array<std::byte, kMaxFillBytes + 16> bytes = {};
};

/// The argument that describes a copy to its kernel. It fits in the 1 KiB of arguments that every
/// OpenCL device allows.
struct CopyLoops {
  static constexpr std::size_t kCapacity = 24;

  std::int64_t dst_offset = 0;
  std::int64_t src_offset = 0;
  /// The strides between the words that a thread reads or writes together, which are the rows of a
  /// cell or the planes.
  std::int64_t dst_step = 0;
  std::int64_t src_step = 0;
  /// The number of words in a gather, of cells along x in a tiled transpose, or of words in a
  /// plane.
  std::uint32_t x_count = 1;
  std::uint32_t y_count = 1;
  /// `loops[0, x_end)` iterate over the cells along x, and `[x_end, y_end)` over the cells along y.
  /// The rest iterate over the blocks, or over the words of a gather. Each group is innermost
  /// first.
  std::int32_t x_end = 0;
  std::int32_t y_end = 0;
  std::int32_t end = 0;
  std::int32_t row_bytes = 0;  ///< The length of the destination's contiguous rows, in a fill.
  std::array<CopyLoop, kCapacity> loops = {};
  /// Not an argument of its own, because NVRTC copies a small argument to local memory in order to
  /// index it.
  FillPattern pattern = {};
};

}  // namespace devferry::detail

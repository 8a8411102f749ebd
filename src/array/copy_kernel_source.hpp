#pragma once

// The generated copy kernels. Extents and strides are arguments, not constants, so that a few
// kernels serve every layout. Each kernel keeps several loads in flight per thread, which a GPU
// needs to reach its bandwidth. Indices are computed without division instructions.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "layout/plan.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// Kernels are written for blocks of this many threads, but are also correct with fewer.
inline constexpr std::int64_t kCopyBlockSize = 256;
/// The longest value that a fill kernel takes.
inline constexpr std::int64_t kMaxFillBytes = 32;

/// Where a realigning kernel finds the bytes of a destination pixel. A pixel is any small group of
/// bytes that repeats along a row: the channels of an image, or one number.
struct PixelMap {
  static constexpr std::int64_t kMaxSize = 16;

  std::int64_t size = 0;    ///< In the destination, where pixels are contiguous.
  std::int64_t stride = 0;  ///< Between the pixels of a source row. It may have any sign.
  /// The offset of each byte from the lowest byte of the source pixel. Unused entries are 0.
  std::array<std::uint8_t, kMaxSize> order = {};
  /// A pixel consists of equal parts from this many planes of the source.
  std::int64_t src_planes = 1;
  /// The source interleaves the pixels of this many planes of the destination.
  std::int64_t dst_planes = 1;
};

/// Everything that a kernel's source depends on.
struct CopyKernelForm {
  enum class Method : std::uint8_t {
    Gather,          ///< Word by word, in the destination's order.
    Tiled,           ///< A transpose through shared memory, so that both sides are coalesced.
    Interleave,      ///< Interleaves a few planes into contiguous pixels.
    Deinterleave,    ///< Splits contiguous pixels into a few planes.
    Fill,            ///< Repeats a value along contiguous rows, which may start anywhere.
    RealignedRows,   ///< Contiguous rows of pixels at any alignment, from rows of the source.
    RealignedTiles,  ///< The same from columns of the source, through shared memory.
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
  PixelMap pixel = {};
  /// Each word is converted as it is loaded, so all the sizes above are the destination's. Fills
  /// and realigning kernels do not convert.
  std::optional<Conversion> conversion = std::nullopt;
  /// A converting gather whose elements are not aligned, and which therefore moves single bytes.
  bool is_misaligned = false;

  /// A description such as "gather/scatter of 4-byte words". It is unique to the form.
  std::string describe() const;

  /// The number of words that each thread stores, if the loops iterate over words. It is 0 if they
  /// iterate over blocks.
  std::int64_t words_per_thread() const;

  /// The kernel's source. Its entry point is "dv_copy", which takes the destination, the source and
  /// a `CopyLoops`. A fill ignores the source.
  std::string source(const Dialect& dialect) const;
};

/// A line of kernel source that defines a constant.
std::string define(std::string_view name, std::int64_t value);

/// The types and macros that come before any copy kernel.
std::string shared_source(const Dialect& dialect, const std::optional<Conversion>& conversion);

/// What `LOAD` and `STORE` need in order to move the words of a form. One kernel may have the
/// `declarations` of several word sizes, and a block for each that starts with its `selection`.
struct WordSource {
  std::string declarations;
  std::string selection;
};

WordSource word_source(const CopyKernelForm& form);

/// The loop of a gather. Each thread moves `BATCH` words of the copy `a` at a time, `block` apart,
/// from the word `first` to `last` in steps of `stride`.
std::string_view gather_loop_source();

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

CopyLoop to_loop(const Axis& axis);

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
  /// The source's span, outside which a realigning kernel must not load.
  std::int64_t src_begin = 0;
  std::int64_t src_end = 0;
  /// The number of words in a gather, of cells along x in a tiled transpose, or of words in a
  /// plane.
  std::uint32_t x_count = 1;
  std::uint32_t y_count = 1;  ///< The number of cells along y, or of pixels in a source row.
  /// `loops[0, x_end)` iterate over the cells along x, and `[x_end, y_end)` over the cells along y.
  /// The rest iterate over the blocks, or over the words of a gather. Each group is innermost
  /// first.
  std::int32_t x_end = 0;
  std::int32_t y_end = 0;
  std::int32_t end = 0;
  std::int32_t row_bytes = 0;  ///< The length of the destination's contiguous rows.
  std::array<CopyLoop, kCapacity> loops = {};
  /// Not an argument of its own, because NVRTC copies a small argument to local memory in order to
  /// index it.
  FillPattern pattern = {};
};

}  // namespace devferry::detail

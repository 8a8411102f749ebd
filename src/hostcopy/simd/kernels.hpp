#pragma once

#include <cstddef>
#include <cstdint>

// The boundary between baseline code and code built for a wider instruction set.
//
// The linker keeps one copy of each inline function, and might keep the AVX2 one. So the arguments
// here are plain data without member functions, and the kernel headers call nothing inline from
// outside this folder. Each kernel is a template over an `Isa` type that is private to one source
// file, which makes its instantiations private as well. An `Isa` provides:
//
//   Vector                  its widest vector of bytes: one or two lanes
//   stream(address, vector) an aligned store that bypasses the caches
//   lookup(bytes, indices)  a shuffle within each lane, giving zero for `kNoByte`
//   join(low, high)         a vector of two lanes, if it is that wide

namespace devferry::detail::hostcopy {

inline constexpr std::int64_t kLineBytes = 64;

/// The size of a lane: the part of a vector within which every instruction set can rearrange bytes
/// cheaply.
inline constexpr std::int64_t kLaneBytes = 16;

/// The processor prefetches ahead of each sequential read, but only by a limited number of lines.
/// Alternating between this many sequential reads keeps memory 5 to 10% busier than one does. Using
/// more gains nothing.
inline constexpr std::int64_t kReadStreams = 4;

inline constexpr std::uint8_t kNoByte = 0x80;

using Lane = std::uint8_t __attribute__((vector_size(kLaneBytes)));

struct Offsets {
  std::int64_t dst;
  std::int64_t src;
};

/// The source cache lines of an upcoming tile. Each kernel prefetches some of them as it works and
/// leaves the rest to the next kernel, because memory would otherwise be idle while a tile is
/// assembled.
struct Lookahead {
  const std::byte* tile;
  const std::int64_t* next_line;
  const std::int64_t* lines_end;
};

/// A matrix whose rows are contiguous in the source and whose columns are contiguous in the
/// destination. Both are at least a lane long.
struct Matrix {
  const std::int64_t* row_starts;
  std::int64_t rows;
  const std::int64_t* column_starts;
  std::int64_t columns;
  bool rows_collide;  ///< True if the rows of a band would evict each other from the cache.
};

/// One load, and where its bytes go in the lane being built.
struct Window {
  Lane indices;
  std::int64_t offset;
};

/// A series of evenly spaced lanes to build. A fixed step is faster than a table of positions,
/// because a load may have to wait until the addresses of all earlier stores are known.
struct Sweep {
  Offsets first;
  Offsets step;
  std::int64_t count;
};

/// Rows of `row_bytes >= kLineBytes` to move from a staging buffer to memory. The line before each
/// staged row holds the end of the same row of the previous tile.
struct StagedRows {
  const Offsets* starts;
  std::int64_t count;
  std::int64_t row_bytes;
};

/// Whether a tile's rows continue those of the previous and next tiles, and so share cache lines
/// with them.
struct Seams {
  bool continues_previous;
  bool continued_by_next;
};

struct Kernels {
  const char* name;

  /// For items of 1, 2, 4, 8 or 16 bytes.
  void (*transpose)(std::byte* dst, const std::byte* src, std::int64_t item, const Matrix& matrix,
                    Lookahead& ahead);

  /// Builds each lane from 1 to `kLaneBytes` windows. May be null.
  void (*shuffle)(std::byte* dst, const std::byte* src, const Window* windows,
                  std::int64_t window_count, const Sweep* sweeps, std::int64_t sweep_count,
                  std::int64_t prefetch_distance);

  /// A `memcpy` whose speed does not depend on the distance between the source and destination.
  void (*copy)(std::byte* dst, const std::byte* src, std::int64_t nbytes);

  /// The remaining functions are null if the instruction set has no streaming stores. `fence` makes
  /// streaming stores visible to other threads.
  void (*stream)(std::byte* dst, const std::byte* src, std::int64_t nbytes);
  void (*stream_rows)(std::byte* dst, std::byte* stage, const StagedRows& rows, Seams seams,
                      Lookahead ahead);
  void (*fence)();
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;  ///< Defined on x86-64 only.
extern const Kernels kNeonKernels;  ///< Defined on AArch64 only.

}  // namespace devferry::detail::hostcopy

#pragma once

#include <cstddef>
#include <cstdint>

// The boundary between baseline code and code built for a wider instruction set.
//
// The linker keeps one copy of each inline function, and might keep the wider one. So the arguments
// here are plain data without member functions, and the kernel headers call nothing inline from
// outside this folder. Each kernel is a template over an `Isa` type that is private to one source
// file, which makes its instantiations private as well. An `Isa` provides:
//
//   Vector                  its widest vector of bytes: one, two or four lanes
//   stream(address, vector) an aligned store that bypasses the caches
//   lookup(bytes, indices)  a shuffle within each lane, or within the whole of a vector of four
//                           lanes, giving zero for `kNoByte`
//   join(low, high)         a vector of two lanes, if that is its widest

namespace devferry::detail::hostcopy {

inline constexpr std::int64_t kLineBytes = 64;

/// The size of a lane: the part of a vector within which every instruction set can rearrange bytes
/// cheaply.
inline constexpr std::int64_t kLaneBytes = 16;

/// The processor prefetches ahead of each sequential read, but only by a limited number of lines.
/// On some, alternating between this many sequential reads keeps memory 5 to 10% busier than one
/// does. Using more gains nothing.
inline constexpr std::int64_t kReadStreams = 4;

/// A streaming kernel that writes no more than this reads from one address at a time.
inline constexpr std::int64_t kMaxUnsplitBytes = 96 * std::int64_t{1024};

inline constexpr std::uint8_t kNoByte = 0x80;

using Lane = std::uint8_t __attribute__((vector_size(kLaneBytes)));

struct Offsets {
  std::int64_t dst;
  std::int64_t src;
};

/// Cache lines of the source to prefetch while rows are streamed. For each whole line of a row's
/// length, the position in `offsets` moves on by `pace`, which has `kPaceBits` of fraction.
struct Lookahead {
  const std::byte* base;
  const std::int64_t* offsets;
  std::int64_t pace;
};

inline constexpr int kPaceBits = 32;

/// A matrix whose rows are contiguous in the source and whose columns are contiguous in the
/// destination.
struct Matrix {
  const std::int64_t* row_starts;
  std::int64_t rows;
  const std::int64_t* column_starts;
  std::int64_t columns;
};

using Transposer = void (*)(std::byte* dst, const std::byte* src, const Matrix& matrix);

/// One load of `Kernels::shuffle_bytes`, and where its bytes go in the vector being built.
struct Window {
  std::uint8_t indices[kLineBytes];
  std::int64_t offset;
};

/// More windows than this do not fit in the registers.
inline constexpr int kMaxHeldWindows = 8;

/// A series of evenly spaced vectors to build. A fixed step is faster than a table of positions,
/// because a load may have to wait until the addresses of all earlier stores are known.
struct Sweep {
  Offsets first;
  Offsets step;
  std::int64_t count;
};

/// Rows of the destination, of `row_bytes >= kLineBytes` each, that are being streamed. Only whole
/// lines can be streamed, so each row's partial first and last lines wait in `heads` and `tails`,
/// which have one line for each row.
struct OpenRows {
  std::byte* first;
  const std::int64_t* starts;  ///< Ascending offsets from `first`.
  std::int64_t count;
  std::int64_t row_bytes;
  std::byte* heads;
  std::byte* tails;
};

struct Kernels {
  const char* name;

  /// The kernels for rows that are too short for these. May be null.
  const Kernels* narrower;

  /// The size of the vectors that `shuffle` loads and builds.
  std::int64_t shuffle_bytes;

  /// The kernel for a matrix of the given size, or null if there is none for such items.
  Transposer (*transposer)(std::int64_t item, std::int64_t rows, std::int64_t columns);

  /// Builds each vector from one or more windows. May be null.
  void (*shuffle)(std::byte* dst, const std::byte* src, const Window* windows,
                  std::int64_t window_count, const Sweep* sweeps, std::int64_t sweep_count);

  /// A `memcpy` whose speed does not depend on the distance between the source and destination.
  void (*copy)(std::byte* dst, const std::byte* src, std::int64_t nbytes);

  /// The remaining functions are null if the instruction set has no streaming stores. `fence` makes
  /// streaming stores visible to other threads.
  void (*stream)(std::byte* dst, const std::byte* src, std::int64_t nbytes);
  /// Streams rows that lie end to end in `stage`, and may load a line on either side of them. If
  /// `continues`, each row completes the line in its tail. Otherwise it fills its head.
  void (*stream_rows)(const OpenRows& rows, const std::byte* stage, bool continues,
                      const Lookahead& ahead);
  /// Writes the heads and tails of rows, given their full length.
  void (*close_rows)(const OpenRows& rows);
  void (*fence)();
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;    ///< Defined on x86-64 only.
extern const Kernels kAvx512Kernels;  ///< Defined on x86-64 only.
extern const Kernels kNeonKernels;    ///< Defined on AArch64 only.

}  // namespace devferry::detail::hostcopy

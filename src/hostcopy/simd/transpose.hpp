#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "hostcopy/simd/kernels.hpp"
#include "hostcopy/simd/lines.hpp"
#include "hostcopy/simd/vector.hpp"

namespace devferry::detail::hostcopy::simd {

inline constexpr int kLanesPerLine = kLineBytes / kLaneBytes;

/// The row width of the buffer in `transpose_packed_band`. Unaligned rows touch one extra line, so
/// wider is better, but the 64 rows needed for 1-byte items must fit easily in the first-level
/// cache.
inline constexpr std::int64_t kPackedRowBytes = 4 * kLineBytes;

/// Loads rows and transposes one square of items in each lane. Zipping the first half of the rows
/// with the second rotates the bits of (row, column) by one, so log2(side) rounds exchange the two.
template <std::int64_t Item, class Vector, int Side>
[[gnu::always_inline]] static inline void load_transposed(Vector (&square)[Side],
                                                          const std::byte* src,
                                                          const std::int64_t* rows) {
#pragma GCC unroll 16
  for (int i = 0; i < Side; ++i) square[i] = load<Vector>(src + rows[i]);

  if constexpr (Side > 1) {
    constexpr std::make_index_sequence<sizeof(Vector)> kBytes;
#pragma GCC unroll 4
    for (int round = 1; round < Side; round *= 2) {
      Vector zipped[Side];
#pragma GCC unroll 8
      for (int i = 0; i < Side; i += 2) {
        zipped[i] = zip<Item, 0>(square[i / 2], square[(i + Side) / 2], kBytes);
        zipped[i + 1] = zip<Item, 1>(square[i / 2], square[(i + Side) / 2], kBytes);
      }
#pragma GCC unroll 16
      for (int i = 0; i < Side; ++i) square[i] = zipped[i];
    }
  }
}

/// Stores `Stack` lanes of one column: lane `Index` of vector `i` of each square.
template <std::size_t Index, class Vector, int Stack, int Side>
[[gnu::always_inline]] static inline void store_column(std::byte* dst,
                                                       const Vector (&squares)[Stack][Side],
                                                       int i) {
  constexpr std::size_t kLanes = Stack == 1 ? 1 : sizeof(Vector) / kLaneBytes;
  constexpr std::make_index_sequence<kLanes * kLaneBytes> kBytes;
#pragma GCC unroll 4
  for (std::size_t s = 0; s < Stack; s += kLanes) {
    store(dst + (s * kLaneBytes),
          pick_lanes<Index>(squares[s][i], squares[s + kLanes - 1][i], kBytes));
  }
}

/// Transposes one band: the rows, starting at `row`, that fill `Stack` lanes of every column. The
/// last step moves back to overlap the previous one, so no scalar code is needed for the remainder.
template <class Isa, class Vector, std::int64_t Item, int Stack>
[[gnu::noinline]] void transpose_band(std::byte* dst, const std::byte* src, const Matrix matrix,
                                      std::int64_t row, Lookahead& ahead) {
  constexpr int kSide = kLaneBytes / Item;
  constexpr std::int64_t kColumns = sizeof(Vector) / Item;
  // Prefetch half of the next tile here. The other half is prefetched while this tile is written
  // out.
  constexpr std::int64_t kPrefetches = kColumns * Stack * kLaneBytes / kLineBytes / 2;
  Lookahead in_registers = ahead;
  dst += row * Item;
  for (std::int64_t next = 0; next < matrix.columns; next += kColumns) {
    const std::int64_t column = at_most(next, matrix.columns - kColumns);
    prefetch_lines(in_registers, kPrefetches);
    Vector squares[Stack][kSide];
#pragma GCC unroll 4
    for (std::int64_t s = 0; s < Stack; ++s) {
      load_transposed<Item>(squares[s], src + (column * Item),
                            matrix.row_starts + row + (s * kSide));
    }
    const std::int64_t* const starts = matrix.column_starts + column;
#pragma GCC unroll 4
    for (int i = 0; i < kSide; ++i) {
      if constexpr (kColumns == kSide) {
        store_column<0>(dst + starts[i], squares, i);
      } else {
        std::byte* const second = dst + starts[kSide + i];
        store_column<0>(dst + starts[i], squares, i);
        store_column<1>(second, squares, i);
      }
    }
  }
  ahead = in_registers;
}

/// Transposes a band after copying it to a compact buffer, so that each source line is fetched only
/// once.
template <class Isa, class Vector, std::int64_t Item>
void transpose_packed_band(std::byte* dst, const std::byte* src, const Matrix& matrix,
                           std::int64_t row, Lookahead& ahead) {
  constexpr std::int64_t kRows = kLineBytes / Item;
  constexpr std::int64_t kColumns = kPackedRowBytes / Item;
  alignas(kLineBytes) std::byte packed[kRows * kPackedRowBytes];
  std::int64_t starts[kRows];
  for (std::int64_t next = 0; next < matrix.columns; next += kColumns) {
    const std::int64_t column = at_most(next, matrix.columns - kColumns);
    for (std::int64_t i = 0; i < kRows; ++i) {
      starts[i] = i * kPackedRowBytes;
      const std::byte* const from = src + matrix.row_starts[row + i] + (column * Item);
#pragma GCC unroll 16
      for (std::size_t at = 0; at < kPackedRowBytes; at += sizeof(Vector)) {
        store(packed + (i * kPackedRowBytes) + at, load<Vector>(from + at));
      }
    }
    transpose_band<Isa, Vector, Item, kLanesPerLine>(
        dst + (row * Item), packed, {starts, kRows, matrix.column_starts + column, kColumns, false},
        0, ahead);
  }
}

/// Writes a whole cache line of each column at a time, for as long as enough rows are left.
template <class Isa, class Vector, std::int64_t Item>
void transpose_bands(std::byte* dst, const std::byte* src, const Matrix& matrix, Lookahead& ahead) {
  constexpr std::int64_t kSide = kLaneBytes / Item;
  constexpr std::int64_t kBandRows = kLineBytes / Item;
  std::int64_t row = 0;
  // One full band that overlaps the previous one is cheaper than two or more thin bands.
  for (; matrix.rows >= kBandRows && matrix.rows - row > kSide; row += kBandRows) {
    const std::int64_t first = at_most(row, matrix.rows - kBandRows);
    if (matrix.rows_collide && matrix.columns * Item >= kPackedRowBytes) {
      transpose_packed_band<Isa, Vector, Item>(dst, src, matrix, first, ahead);
    } else {
      transpose_band<Isa, Vector, Item, kLanesPerLine>(dst, src, matrix, first, ahead);
    }
  }
  for (; row < matrix.rows; row += kSide) {
    transpose_band<Isa, Vector, Item, 1>(dst, src, matrix, at_most(row, matrix.rows - kSide),
                                         ahead);
  }
}

template <class Isa, std::int64_t Item = 1>
void transpose(std::byte* dst, const std::byte* src, std::int64_t item, const Matrix& matrix,
               Lookahead& ahead) {
  using Vector = typename Isa::Vector;
  if (item != Item) {
    if constexpr (Item < kLaneBytes) transpose<Isa, Item * 2>(dst, src, item, matrix, ahead);
  } else if (matrix.columns * Item >= std::int64_t{sizeof(Vector)}) {
    transpose_bands<Isa, Vector, Item>(dst, src, matrix, ahead);
  } else {
    transpose_bands<Isa, Lane, Item>(dst, src, matrix, ahead);
  }
}

}  // namespace devferry::detail::hostcopy::simd

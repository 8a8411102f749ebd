#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "hostcopy/simd/kernels.hpp"
#include "hostcopy/simd/vector.hpp"

namespace devferry::detail::hostcopy::simd {

/// Keeps the compiler from loading a long table before a loop, into more registers than there are.
[[gnu::always_inline]] static inline const std::int64_t* reloaded(const std::int64_t* table) {
  asm volatile("" : "+r"(table));
  return table;
}

/// Calls `step` with each number below `Count`.
template <int Count, bool Unrolled, class Step>
[[gnu::always_inline]] static inline void repeat(Step step) {
  if constexpr (Unrolled) {
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) step(i);
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < Count; ++i) step(i);
  }
}

/// Loads rows and transposes one square of items in each lane. Zipping the first half of the rows
/// with the second rotates the bits of (row, column) by one, so log2(side) rounds exchange the two.
template <std::int64_t Item, class Vector, int Side>
[[gnu::always_inline]] static inline void load_transposed(Vector (&square)[Side],
                                                          const std::byte* src,
                                                          const std::int64_t* rows) {
#pragma GCC unroll 16
  for (int i = 0; i < Side; ++i) square[i] = load_items<Item, Vector>(src + rows[i]);

  if constexpr (Side > 1) {
    constexpr std::make_index_sequence<sizeof(Vector) / kSlotBytes<Item>> kItems;
#pragma GCC unroll 4
    for (int round = 1; round < Side; round *= 2) {
      Vector zipped[Side];
#pragma GCC unroll 8
      for (int i = 0; i < Side; i += 2) {
        zipped[i] = zip<0>(square[i / 2], square[(i + Side) / 2], kItems);
        zipped[i + 1] = zip<1>(square[i / 2], square[(i + Side) / 2], kItems);
      }
#pragma GCC unroll 16
      for (int i = 0; i < Side; ++i) square[i] = zipped[i];
    }
  }
}

/// Transposes a square of lanes, in which each vector is a row.
template <class Vector, int Lanes>
[[gnu::always_inline]] static inline void transpose_lanes(Vector (&rows)[Lanes]) {
  if constexpr (Lanes > 1) {
    constexpr std::make_index_sequence<2 * Lanes> kWords;
#pragma GCC unroll 2
    for (int round = 1; round < Lanes; round *= 2) {
      Vector unzipped[Lanes];
#pragma GCC unroll 2
      for (int i = 0; i < Lanes; i += 2) {
        unzipped[i / 2] = unzip_lanes<0>(rows[i], rows[i + 1], kWords);
        unzipped[(i + Lanes) / 2] = unzip_lanes<1>(rows[i], rows[i + 1], kWords);
      }
#pragma GCC unroll 4
      for (int i = 0; i < Lanes; ++i) rows[i] = unzipped[i];
    }
  }
}

/// Transposes as many rows as fill a cache line of each column, and as many columns as fill `Width`
/// vectors of each row. The vectors of one line are accessed together on both sides, because rows
/// or columns that share a cache set would evict the line in between.
template <class Vector, std::int64_t Item, int Width>
[[gnu::always_inline]] static inline void transpose_lines(std::byte* dst, const std::byte* src,
                                                          const std::int64_t* rows,
                                                          const std::int64_t* columns) {
  constexpr int kSide = kLaneBytes / kSlotBytes<Item>;
  constexpr int kLanes = sizeof(Vector) / kLaneBytes;
  constexpr int kStrips = kLineBytes / kLaneBytes;
  constexpr std::int64_t kVectorBytes = kLanes * kSide * Item;
  // What does not fit in the registers gains little from unrolled loops.
  constexpr bool kUnrolled = kStrips * kSide <= 16;
  Vector strips[Width][kStrips][kSide];
  repeat<kStrips, kUnrolled>([&](int s) __attribute__((always_inline)) {
    repeat<Width, kUnrolled>([&](int w) __attribute__((always_inline)) {
      load_transposed<Item>(strips[w][s], src + (w * kVectorBytes), rows + (s * kSide));
    });
  });
  repeat<Width, kUnrolled>([&](int w) __attribute__((always_inline)) {
    repeat<kSide, kUnrolled>([&](int i) __attribute__((always_inline)) {
      Vector lines[kStrips / kLanes][kLanes];
#pragma GCC unroll 4
      for (int s = 0; s < kStrips; ++s) lines[s / kLanes][s % kLanes] = strips[w][s][i];
#pragma GCC unroll 4
      for (auto& square : lines) transpose_lanes(square);
#pragma GCC unroll 4
      for (int lane = 0; lane < kLanes; ++lane) {
        std::byte* const column = dst + columns[(((w * kLanes) + lane) * kSide) + i];
#pragma GCC unroll 4
        for (int part = 0; part < kStrips / kLanes; ++part) {
          store_items<Item>(column + (part * kVectorBytes), lines[part][lane]);
        }
      }
    });
  });
}

/// Transposes as many rows as fill one lane of each column.
template <class Vector, std::int64_t Item, std::size_t... Index>
[[gnu::always_inline]] static inline void transpose_strip(std::byte* dst, const std::byte* src,
                                                          const std::int64_t* rows,
                                                          const std::int64_t* columns,
                                                          std::index_sequence<Index...> /*lanes*/) {
  constexpr int kSide = kLaneBytes / kSlotBytes<Item>;
  Vector strip[kSide];
  load_transposed<Item>(strip, src, rows);
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    (store(dst + columns[(Index * kSide) + i], lane_of<Index>(strip[i])), ...);
  }
}

/// Transposes the band of rows that starts at `row`. The last step moves back to overlap the
/// previous one, so no scalar code is needed for the remainder. A `Width` of zero means a thin
/// band.
template <class Isa, class Vector, std::int64_t Item, int Width>
[[gnu::always_inline]] inline void transpose_band(std::byte* dst, const std::byte* src,
                                                  const Matrix& matrix, std::int64_t row) {
  constexpr std::int64_t kColumns = (Width > 0 ? Width : 1) * sizeof(Vector) / kSlotBytes<Item>;
  for (std::int64_t next = 0; next < matrix.columns; next += kColumns) {
    const std::int64_t column = at_most(next, matrix.columns - kColumns);
    const std::int64_t* const rows = kLineBytes / kSlotBytes<Item> > 8
                                         ? reloaded(matrix.row_starts + row)
                                         : matrix.row_starts + row;
    const std::int64_t* const columns = reloaded(matrix.column_starts + column);
    if constexpr (Width > 0) {
      transpose_lines<Vector, Item, Width>(dst + (row * Item), src + (column * Item), rows,
                                           columns);
    } else {
      transpose_strip<Vector, Item>(dst + (row * Item), src + (column * Item), rows, columns,
                                    std::make_index_sequence<sizeof(Vector) / kLaneBytes>());
    }
  }
}

template <class Isa, class Vector, std::int64_t Item>
[[gnu::noinline]] void transpose_thin_bands(std::byte* dst, const std::byte* src,
                                            const Matrix matrix, std::int64_t row) {
  constexpr std::int64_t kRows = kLaneBytes / Item;
  for (; row < matrix.rows; row += kRows) {
    transpose_band<Isa, Vector, Item, 0>(dst, src, matrix, at_most(row, matrix.rows - kRows));
  }
}

template <class Isa, class Vector, std::int64_t Item, int Width>
void transpose(std::byte* dst, const std::byte* src, const Matrix& whole) {
  constexpr std::int64_t kRows = kLineBytes / kSlotBytes<Item>;
  constexpr bool kPadded = kSlotBytes<Item> != Item;
  // One full band that overlaps the previous one is cheaper than two or more thin bands.
  constexpr std::int64_t kThinRows = kPadded ? 0 : kLaneBytes / Item;
  const Matrix matrix = whole;
  std::int64_t row = 0;
  for (; matrix.rows >= kRows && matrix.rows - row > kThinRows; row += kRows) {
    transpose_band<Isa, Vector, Item, Width>(dst, src, matrix, at_most(row, matrix.rows - kRows));
  }
  if constexpr (!kPadded) {
    if (row < matrix.rows) transpose_thin_bands<Isa, Vector, Item>(dst, src, matrix, row);
  }
}

template <class Isa, class Vector, std::int64_t Item>
Transposer transposer_for(std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kPerLine = kLineBytes / kSlotBytes<Item>;
  constexpr int kVectorsPerLine = kLineBytes / sizeof(Vector);
  if (rows < (kSlotBytes<Item> == Item ? kLaneBytes / Item : kPerLine)) return nullptr;
  // A band of few rows fits in one cache set, so it need not read whole lines.
  if constexpr (sizeof(Vector) == sizeof(typename Isa::Vector) && kPerLine > 8) {
    if (columns % kPerLine == 0) return transpose<Isa, Vector, Item, kVectorsPerLine>;
  }
  if (columns * kVectorsPerLine >= kPerLine) return transpose<Isa, Vector, Item, 1>;
  // The widest vectors leave short rows to the narrower kernels.
  if constexpr (kVectorsPerLine == 2) return transposer_for<Isa, Lane, Item>(rows, columns);
  return nullptr;
}

template <class Isa>
Transposer transposer(std::int64_t item, std::int64_t rows, std::int64_t columns) {
  using Vector = typename Isa::Vector;
  if (item == 1) return transposer_for<Isa, Vector, 1>(rows, columns);
  if (item == 2) return transposer_for<Isa, Vector, 2>(rows, columns);
  if (item == 4) return transposer_for<Isa, Vector, 4>(rows, columns);
  if (item == 8) return transposer_for<Isa, Vector, 8>(rows, columns);
  if (item == 16) return transposer_for<Isa, Vector, 16>(rows, columns);
  // Padding needs an instruction that shuffles bytes.
  if constexpr (requires(Vector bytes) { Isa::lookup(bytes, bytes); }) {
    if (item == 3) return transposer_for<Isa, Vector, 3>(rows, columns);
    if (item == 6) return transposer_for<Isa, Vector, 6>(rows, columns);
    if (item == 12) return transposer_for<Isa, Vector, 12>(rows, columns);
  }
  return nullptr;
}

}  // namespace devferry::detail::hostcopy::simd

#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hostcopy/simd/kernels.hpp"
#include "hostcopy/simd/vector.hpp"

// Copies of contiguous bytes, a cache line at a time.

namespace devferry::detail::hostcopy::simd {

[[gnu::always_inline]] static inline std::int64_t bytes_into_line(const std::byte* address) {
  return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(address) % kLineBytes);
}

template <class Isa>
[[gnu::always_inline]] inline void copy_line(std::byte* dst, const std::byte* src) {
  using Vector = typename Isa::Vector;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kLineBytes; i += sizeof(Vector)) {
    store(dst + i, load<Vector>(src + i));
  }
}

template <class Isa>
[[gnu::always_inline]] inline void stream_line(std::byte* dst, const std::byte* src) {
  using Vector = typename Isa::Vector;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kLineBytes; i += sizeof(Vector)) {
    Isa::stream(dst + i, load<Vector>(src + i));
  }
}

/// Whether a forward copy would stall. A load waits for recent stores whose addresses match its own
/// modulo the page size. If the destination is just past the source, modulo the page size, that
/// happens on every line, and the copy runs up to three times slower.
[[gnu::always_inline]] static inline bool stalls_forwards(const std::byte* dst,
                                                          const std::byte* src) {
  constexpr std::uintptr_t kPage = 4096;
  constexpr std::uintptr_t kStoresInFlight = 512;
  const std::uintptr_t distance =
      (reinterpret_cast<std::uintptr_t>(dst) - reinterpret_cast<std::uintptr_t>(src)) % kPage;
  return distance > 0 && distance < kStoresInFlight;
}

template <class Isa>
void copy(std::byte* dst, const std::byte* src, std::int64_t nbytes) {
  if (nbytes < kLineBytes || !stalls_forwards(dst, src)) {
    std::memcpy(dst, src, static_cast<std::size_t>(nbytes));
    return;
  }
  copy_line<Isa>(dst + nbytes - kLineBytes, src + nbytes - kLineBytes);
  for (std::int64_t at = nbytes - bytes_into_line(dst + nbytes) - kLineBytes; at > 0;
       at -= kLineBytes) {
    copy_line<Isa>(dst + at, src + at);
  }
  copy_line<Isa>(dst, src);
}

/// Streams whole lines. A long run is split into `kReadStreams` parts, which are copied in
/// alternation.
template <class Isa, bool Backwards>
void stream_lines(std::byte* dst, const std::byte* src, std::int64_t nbytes) {
  constexpr std::int64_t kTurn = 8 * kLineBytes;  // Shorter writes scatter over the memory chips.
  constexpr std::int64_t kMinPart = 128 * kTurn;  // Each part starts with cold prefetchers.
  constexpr std::int64_t kAhead = 32 * kLineBytes;
  const auto stream_between = [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t done = first; done < last; done += kLineBytes) {
      const std::int64_t later = at_most(done + kAhead, nbytes - kLineBytes);
      __builtin_prefetch(src + (Backwards ? nbytes - kLineBytes - later : later));
      const std::int64_t at = Backwards ? nbytes - kLineBytes - done : done;
      stream_line<Isa>(dst + at, src + at);
    }
  };

  const std::int64_t part =
      nbytes < kReadStreams * kMinPart ? 0 : nbytes / (kReadStreams * kTurn) * kTurn;
  for (std::int64_t turn = 0; turn < part; turn += kTurn) {
    for (std::int64_t first = turn; first < kReadStreams * part; first += part) {
      stream_between(first, first + kTurn);
    }
  }
  stream_between(kReadStreams * part, nbytes);
}

/// Only whole lines are streamed, because memory has to read and merge a partial one.
template <class Isa>
void stream(std::byte* dst, const std::byte* src, std::int64_t nbytes) {
  const std::int64_t begin = at_most((kLineBytes - bytes_into_line(dst)) % kLineBytes, nbytes);
  const std::int64_t end = nbytes - ((nbytes - begin) % kLineBytes);
  std::memcpy(dst, src, static_cast<std::size_t>(begin));
  if (stalls_forwards(dst, src)) {
    stream_lines<Isa, true>(dst + begin, src + begin, end - begin);
  } else {
    stream_lines<Isa, false>(dst + begin, src + begin, end - begin);
  }
  std::memcpy(dst + end, src + end, static_cast<std::size_t>(nbytes - end));
}

/// Streams a line whose first `split` bytes come from the line at `before`, and the rest from the
/// line at `after`.
template <class Isa>
[[gnu::always_inline]] inline void stream_joined(std::byte* dst, const std::byte* before,
                                                 const std::byte* after, std::int64_t split) {
  using Vector = typename Isa::Vector;
  // Eight words of ones, and eight of zeros.
  alignas(kLineBytes) static constexpr std::int64_t kMasks[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const std::byte* const masks = reinterpret_cast<const std::byte*>(kMasks) + kLineBytes - split;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kLineBytes; i += sizeof(Vector)) {
    const auto mask = load<Vector>(masks + i);
    Isa::stream(dst + i, (load<Vector>(before + i) & mask) | (load<Vector>(after + i) & ~mask));
  }
}

/// Prefetches go between the stores, to keep memory busy with both reads and writes. With fewer
/// prefetches than stores, some are repeated, which costs less than a branch. `Lines` is the number
/// of whole lines in a row's length, with at most one prefetch for each, or zero for any.
template <class Isa, int Lines>
[[gnu::noinline]] void stream_rows_of(const OpenRows& open, const std::byte* stage, bool continues,
                                      const Lookahead& lookahead) {
  const OpenRows rows = open;
  const Lookahead ahead = lookahead;
  const std::int64_t lines = Lines > 0 ? Lines : rows.row_bytes / kLineBytes;
  std::int64_t progress = 0;
  const auto prefetch_next = [&] {
    std::int64_t line = progress >> kPaceBits;
    progress += ahead.pace;
    do {
      __builtin_prefetch(ahead.base + ahead.offsets[line]);
    } while (Lines == 0 && ++line < progress >> kPaceBits);
  };

  for (std::int64_t row = 0; row < rows.count; ++row, stage += rows.row_bytes) {
    std::byte* const start = rows.first + rows.starts[row];
    std::byte* const tail = rows.tails + (row * kLineBytes);
    const std::int64_t split = bytes_into_line(start);
    std::byte* const to = start - split;
    const std::byte* const from = stage - split;
    prefetch_next();
    if (split == 0) {
      stream_line<Isa>(to, from);
    } else if (continues) {
      stream_joined<Isa>(to, tail, from, split);
    } else {
      copy_line<Isa>(rows.heads + (row * kLineBytes), from);
    }
    std::int64_t at = kLineBytes;
    for (; at < lines * kLineBytes; at += kLineBytes) {
      prefetch_next();
      stream_line<Isa>(to + at, from + at);
    }
    if (at + kLineBytes <= split + rows.row_bytes) {
      stream_line<Isa>(to + at, from + at);
      at += kLineBytes;
    }
    if (at < split + rows.row_bytes) copy_line<Isa>(tail, from + at);
  }
}

/// Most tiles have rows of four lines, for which the loop over lines is worth unrolling.
template <class Isa>
void stream_rows(const OpenRows& rows, const std::byte* stage, bool continues,
                 const Lookahead& ahead) {
  if (rows.row_bytes / kLineBytes == 4 && ahead.pace <= std::int64_t{1} << kPaceBits) {
    stream_rows_of<Isa, 4>(rows, stage, continues, ahead);
  } else {
    stream_rows_of<Isa, 0>(rows, stage, continues, ahead);
  }
}

/// Where one row ends at the start of the next, the line that they share is streamed. Other partial
/// lines take ordinary stores, which wait for the line to be fetched, so all are prefetched first.
template <class Isa>
void close_rows(const OpenRows& open) {
  const OpenRows rows = open;
  const auto follows = [&](std::int64_t row) {
    return row > 0 && row < rows.count && rows.starts[row] == rows.starts[row - 1] + rows.row_bytes;
  };
  for (std::int64_t row = 0; row < rows.count; ++row) {
    std::byte* const start = rows.first + rows.starts[row];
    std::byte* const end = start + rows.row_bytes;
    if (!follows(row) && bytes_into_line(start) != 0) __builtin_prefetch(start, 1);
    if (!follows(row + 1) && bytes_into_line(end) != 0) __builtin_prefetch(end, 1);
  }
  for (std::int64_t row = 0; row < rows.count; ++row) {
    std::byte* const start = rows.first + rows.starts[row];
    std::byte* const end = start + rows.row_bytes;
    const std::byte* const head = rows.heads + (row * kLineBytes);
    const std::byte* const tail = rows.tails + (row * kLineBytes);
    if (const std::int64_t split = bytes_into_line(start); split != 0 && follows(row)) {
      stream_joined<Isa>(start - split, tail - kLineBytes, head, split);
    } else if (split != 0) {
      std::memcpy(start, head + split, static_cast<std::size_t>(kLineBytes - split));
    }
    if (const std::int64_t split = bytes_into_line(end); split != 0 && !follows(row + 1)) {
      std::memcpy(end - split, tail, static_cast<std::size_t>(split));
    }
  }
}

}  // namespace devferry::detail::hostcopy::simd

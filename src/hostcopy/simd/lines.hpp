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

/// Prefetches the cache line at `edge` if `edge` falls inside it. Such a partial line is written
/// with ordinary stores, which stall the streaming stores until the line has been fetched.
[[gnu::always_inline]] static inline void prefetch_partial_line(const std::byte* edge) {
  if (bytes_into_line(edge) != 0) __builtin_prefetch(edge, 1);
}

/// Fetches into the second-level cache, which has room for a whole tile.
[[gnu::always_inline]] static inline void prefetch_source(const std::byte* address) {
  __builtin_prefetch(address, 0, 2);
}

[[gnu::always_inline]] static inline void prefetch_lines(Lookahead& ahead, std::int64_t count) {
  const std::int64_t* const stop =
      ahead.next_line + at_most(count, ahead.lines_end - ahead.next_line);
  for (; ahead.next_line != stop; ++ahead.next_line) prefetch_source(ahead.tile + *ahead.next_line);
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
  using Vector = typename Isa::Vector;
  constexpr auto kStep = std::int64_t{sizeof(Vector)};
  constexpr std::int64_t kTurn = 8 * kLineBytes;  // Shorter writes scatter over the memory chips.
  constexpr std::int64_t kMinPart = 128 * kTurn;  // Each part starts with cold prefetchers.
  const auto stream_between = [&](std::int64_t first, std::int64_t last) {
#pragma GCC unroll 2
    for (std::int64_t done = first; done < last; done += kStep) {
      const std::int64_t at = Backwards ? nbytes - kStep - done : done;
      Isa::stream(dst + at, load<Vector>(src + at));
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

/// A row's last partial line is left for the next tile if that tile will complete it. Prefetches
/// are spread evenly between the stores, to keep memory busy with both reads and writes.
template <class Isa>
void stream_rows(std::byte* dst, std::byte* stage, const StagedRows& rows, Seams seams,
                 Lookahead ahead) {
  constexpr std::int64_t kRowsAhead = 8;  // About one memory latency's worth of short rows.
  const std::int64_t row_bytes = rows.row_bytes;
  const std::int64_t stores = rows.count * row_bytes / kLineBytes;
  const std::int64_t prefetches = ahead.lines_end - ahead.next_line;
  std::int64_t credit = 0;

  for (std::int64_t row = 0; row < rows.count; ++row) {
    if (row + kRowsAhead < rows.count) {
      const std::byte* const later = dst + rows.starts[row + kRowsAhead].dst;
      if (!seams.continues_previous) prefetch_partial_line(later);
      if (!seams.continued_by_next) prefetch_partial_line(later + row_bytes);
    }
    std::byte* const to = dst + rows.starts[row].dst;
    std::byte* const from = stage + rows.starts[row].src;
    std::int64_t at = -bytes_into_line(to);
    if (at < 0 && !seams.continues_previous) {
      at += kLineBytes;
      std::memcpy(to, from, static_cast<std::size_t>(at));
    }
    for (; at + kLineBytes <= row_bytes; at += kLineBytes) {
      for (credit += prefetches; credit >= stores; credit -= stores) prefetch_lines(ahead, 1);
      stream_line<Isa>(to + at, from + at);
    }
    if (at == row_bytes) continue;
    if (seams.continued_by_next) {
      copy_line<Isa>(from - kLineBytes, from + row_bytes - kLineBytes);
    } else {
      std::memcpy(to + at, from + at, static_cast<std::size_t>(row_bytes - at));
    }
  }
  prefetch_lines(ahead, prefetches);
}

}  // namespace devferry::detail::hostcopy::simd

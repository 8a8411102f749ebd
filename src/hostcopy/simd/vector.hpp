#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "hostcopy/simd/kernels.hpp"

// Operations on the compiler's generic vectors. They are `static` so that each instruction set
// gets its own copy.

namespace devferry::detail::hostcopy::simd {

template <class Vector>
[[gnu::always_inline]] static inline Vector load(const std::byte* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Vector>
[[gnu::always_inline]] static inline void store(std::byte* address, Vector vector) {
  std::memcpy(address, &vector, sizeof vector);
}

/// Replaces `std::min`, whose instantiations the linker would share with baseline code.
[[gnu::always_inline]] static inline std::int64_t at_most(std::int64_t value, std::int64_t limit) {
  return value < limit ? value : limit;
}

/// Returns lane `Index` of `a`, followed by lane `Index` of `b` if the `Byte` sequence is two lanes
/// long.
template <std::size_t Index, class Vector, std::size_t... Byte>
[[gnu::always_inline]] static inline auto pick_lanes(Vector a, Vector b,
                                                     std::index_sequence<Byte...> /*bytes*/) {
  return __builtin_shufflevector(
      a, b, ((Byte / kLaneBytes * sizeof(Vector)) + (Index * kLaneBytes) + (Byte % kLaneBytes))...);
}

/// The index, in two concatenated vectors, of the byte that `zip` puts at position `byte`.
static constexpr std::size_t zip_source(std::size_t byte, std::size_t width, std::size_t item,
                                        std::size_t half) {
  const std::size_t lane_start = byte / kLaneBytes * kLaneBytes;
  const std::size_t slot = byte % kLaneBytes / item;
  return (slot % 2 * width) + lane_start + (half * kLaneBytes / 2) + (slot / 2 * item) +
         (byte % item);
}

/// Within each lane, alternates the items of the low (0) or high (1) halves of `a` and `b`.
template <std::size_t Item, std::size_t Half, class Vector, std::size_t... Byte>
[[gnu::always_inline]] static inline Vector zip(Vector a, Vector b,
                                                std::index_sequence<Byte...> /*bytes*/) {
  return __builtin_shufflevector(a, b, zip_source(Byte, sizeof(Vector), Item, Half)...);
}

}  // namespace devferry::detail::hostcopy::simd

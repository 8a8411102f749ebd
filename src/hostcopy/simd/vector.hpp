#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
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

template <std::size_t Index, class Vector, std::size_t... Byte>
[[gnu::always_inline]] static inline Lane lane_of(Vector vector,
                                                  std::index_sequence<Byte...> /*bytes*/) {
  return __builtin_shufflevector(vector, vector, ((Index * kLaneBytes) + Byte)...);
}

template <std::size_t Index, class Vector>
[[gnu::always_inline]] static inline Lane lane_of(Vector vector) {
  return lane_of<Index>(vector, std::make_index_sequence<kLaneBytes>());
}

/// A vector's bytes as words of `Size` bytes. Compilers find the cheapest instruction for a shuffle
/// only if it is written in the largest words that it keeps whole.
template <class Vector, std::size_t Size>
struct Words {
  using Word = std::conditional_t<
      Size == 1, std::uint8_t,
      std::conditional_t<Size == 2, std::uint16_t,
                         std::conditional_t<Size == 4, std::uint32_t, std::uint64_t>>>;
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias.
  typedef Word Type __attribute__((vector_size(sizeof(Vector))));
};

/// The even (0) or odd (1) lanes of `a`, followed by those of `b`.
template <std::size_t Parity, class Vector, std::size_t... Word>
[[gnu::always_inline]] static inline Vector unzip_lanes(Vector a, Vector b,
                                                        std::index_sequence<Word...> /*words*/) {
  using Halves = typename Words<Vector, kLaneBytes / 2>::Type;
  return reinterpret_cast<Vector>(
      __builtin_shufflevector(reinterpret_cast<Halves>(a), reinterpret_cast<Halves>(b),
                              ((Word / 2 * 4) + (2 * Parity) + (Word % 2))...));
}

/// Within each lane, alternates the items of the low (0) or high (1) halves of `a` and `b`.
template <std::size_t Half, class Vector, std::size_t... Item>
[[gnu::always_inline]] static inline Vector zip(Vector a, Vector b,
                                                std::index_sequence<Item...> /*items*/) {
  constexpr std::size_t kCount = sizeof...(Item);
  constexpr std::size_t kPerLane = kCount * kLaneBytes / sizeof(Vector);
  using Items = typename Words<Vector, sizeof(Vector) / kCount>::Type;
  return reinterpret_cast<Vector>(
      __builtin_shufflevector(reinterpret_cast<Items>(a), reinterpret_cast<Items>(b),
                              ((Item % 2 * kCount) + (Item / kPerLane * kPerLane) +
                               (Half * kPerLane / 2) + (Item % kPerLane / 2))...));
}

template <class Vector>
struct HalfOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias.
  typedef std::uint8_t Type __attribute__((vector_size(sizeof(Vector) / 2)));
};

// Items of three channels are padded to four in a vector. In memory they
// take three quarters of a vector, which two halves cover exactly by overlapping.

template <std::size_t Item, class Vector, std::size_t... Byte>
[[gnu::always_inline]] static inline Vector load_padded(const std::byte* address,
                                                        std::index_sequence<Byte...> /*bytes*/) {
  using Half = typename HalfOf<Vector>::Type;
  constexpr std::size_t kSlot = Item / 3 * 4;
  constexpr std::size_t kQuarter = sizeof(Vector) / 4;
  const Vector halves =
      __builtin_shufflevector(load<Half>(address), load<Half>(address + kQuarter), Byte...);
  return __builtin_shufflevector(
      halves, halves,
      ((Byte / kSlot * Item) + (Byte % kSlot % Item) + (Byte < 2 * kQuarter ? 0 : kQuarter))...);
}

static constexpr std::size_t padded_position(std::size_t byte, std::size_t item, std::size_t slot) {
  return (byte / item * slot) + (byte % item);
}

template <std::size_t Item, class Vector, std::size_t... Byte>
[[gnu::always_inline]] static inline void store_padded(std::byte* address, Vector vector,
                                                       std::index_sequence<Byte...> /*bytes*/) {
  constexpr std::size_t kSlot = Item / 3 * 4;
  constexpr std::size_t kQuarter = sizeof(Vector) / 4;
  const Vector halves = __builtin_shufflevector(
      vector, vector,
      padded_position(Byte < 2 * kQuarter ? Byte : Byte - kQuarter, Item, kSlot)...);
  const auto* const bytes = reinterpret_cast<const std::byte*>(&halves);
  std::memcpy(address, bytes, 2 * kQuarter);
  std::memcpy(address + kQuarter, bytes + (2 * kQuarter), 2 * kQuarter);
}

/// The bytes that an item takes in a vector.
template <std::int64_t Item>
inline constexpr std::int64_t kSlotBytes = Item % 3 == 0 ? Item / 3 * 4 : Item;

template <std::int64_t Item, class Vector>
[[gnu::always_inline]] static inline Vector load_items(const std::byte* address) {
  if constexpr (kSlotBytes<Item> == Item) {
    return load<Vector>(address);
  } else {
    return load_padded<Item, Vector>(address, std::make_index_sequence<sizeof(Vector)>());
  }
}

template <std::int64_t Item, class Vector>
[[gnu::always_inline]] static inline void store_items(std::byte* address, Vector vector) {
  if constexpr (kSlotBytes<Item> == Item) {
    store(address, vector);
  } else {
    store_padded<Item>(address, vector, std::make_index_sequence<sizeof(Vector)>());
  }
}

}  // namespace devferry::detail::hostcopy::simd

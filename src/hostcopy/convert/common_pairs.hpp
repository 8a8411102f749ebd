#pragma once

// Conversions from the usual types of pixels, samples and weights to `float32`, `bfloat16` and
// `float16`. Each decodes to a vector of floats and encodes from it without leaving the registers,
// and can stream straight from them. An `Isa` provides:
//
//   Floats, Bits                 its widest vectors of `float` and `std::uint32_t`
//   decode<Type>(address)        one vector of floats, from as many elements
//   sign_extend(address)         that many bytes, as a vector of 16-bit words
//   from_halves(words)           such words, read as `float16`
//   to_halves(low, high)         two vectors of floats as one of `float16`
//   high_halves(low, high)       the upper 16 bits of each number of two vectors, as one vector
//   stream(address, bits)        an aligned store that bypasses the caches

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "hostcopy/convert/elements.hpp"
#include "hostcopy/convert/number_kernels.hpp"
#include "hostcopy/simd/kernels.hpp"

namespace devferry::detail::hostcopy::numbers {

template <class Isa, NumberType To, NumberType From>
class CommonPair {
 public:
  static void convert(std::byte* dst, const std::byte* src, std::int64_t count) {
    if (count < kWidth) {
      convert_few(dst, src, count);
      return;
    }
    // The last vector overlaps the one before it.
    const std::int64_t last = count - kWidth;
#pragma GCC unroll 2
    for (std::int64_t i = 0; i < last; i += kWidth) store(dst, src, i);
    store(dst, src, last);
  }

  /// A long run is split into `kReadStreams` parts, which are converted in alternation.
  static void stream(std::byte* dst, const std::byte* src, std::int64_t count) {
    constexpr std::int64_t kTurn = 8 * kLineBytes / kDstSize;
    constexpr std::int64_t kMinPart = 64 * kTurn;  // Each part starts with cold prefetchers.
    const std::int64_t part =
        count < kReadStreams * kMinPart ? 0 : count / (kReadStreams * kTurn) * kTurn;
    for (std::int64_t done = 0; done < part; done += kTurn) {
      for (std::int64_t first = done; first < kReadStreams * part; first += part) {
        stream_between(dst, src, first, first + kTurn);
      }
    }
    stream_between(dst, src, kReadStreams * part, count);
  }

 private:
  using Floats = typename Isa::Floats;
  using Bits = typename Isa::Bits;

  static constexpr std::int64_t kDstSize = sizeof(Stored<To>);
  static constexpr std::int64_t kSrcSize = sizeof(Stored<From>);
  /// The number of elements in a vector of the destination's type.
  static constexpr std::int64_t kWidth = sizeof(Bits) / kDstSize;
  static constexpr std::int64_t kPrefetchBytes = 1024;

  /// The two `float8` types fit in `float16`, at most with another bias.
  [[gnu::always_inline]] static Floats decode(const std::byte* src) {
    if constexpr (From == NumberType::Float8E5M2) {
      return Isa::from_halves(Isa::sign_extend(src) << 8);
    } else if constexpr (From == NumberType::Float8E4M3Fn) {
      const auto halves = Isa::sign_extend(src) << 7 & 0xbf80;
      const auto nan_exponent = ((halves & 0x3f80) + 0x80) & 0x4000;
      return Isa::from_halves(halves | nan_exponent) * 256.0F;
    } else {
      return Isa::template decode<From>(src);
    }
  }

  /// The result is in the upper 16 bits.
  static Bits round_to_bfloat16(Floats values) {
    const auto bits = reinterpret_cast<Bits>(values);
    if constexpr (kSrcSize == 1) return bits;  // No value has more than eight significant bits.
    const Bits rounded = bits + 0x7fff + (bits >> 16 & 1);
    if constexpr (std::is_same_v<Stored<From>, float> || From == NumberType::Float16) {
      // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
      return values == values ? rounded : bits | kFloatNan;
    }
    return rounded;
  }

  [[gnu::always_inline]] static Bits next_vector(const std::byte* src) {
    const Floats low = decode(src);
    if constexpr (To == NumberType::Float32) {
      return reinterpret_cast<Bits>(low);
    } else {
      const Floats high = decode(src + (kWidth / 2 * kSrcSize));
      if constexpr (To == NumberType::Float16) return Isa::to_halves(low, high);
      return Isa::high_halves(round_to_bfloat16(low), round_to_bfloat16(high));
    }
  }

  [[gnu::always_inline]] static void store(std::byte* dst, const std::byte* src, std::int64_t at) {
    const Bits result = next_vector(src + (at * kSrcSize));
    std::memcpy(dst + (at * kDstSize), &result, sizeof result);
  }

  [[gnu::noinline]] static void convert_few(std::byte* dst, const std::byte* src,
                                            std::int64_t count) {
    if (count == 0) return;
    std::byte padded[kWidth * kSrcSize] = {};  // NOLINT(modernize-avoid-c-arrays)
    std::memcpy(padded, src, static_cast<std::size_t>(count * kSrcSize));
    const Bits result = next_vector(padded);
    std::memcpy(dst, &result, static_cast<std::size_t>(count * kDstSize));
  }

  [[gnu::always_inline]] static void stream_between(std::byte* dst, const std::byte* src,
                                                    std::int64_t first, std::int64_t last) {
    for (std::int64_t i = first; i < last; i += kWidth) {
      for (std::int64_t at = 0; at < kWidth * kSrcSize; at += kLineBytes) {
        __builtin_prefetch(src + (i * kSrcSize) + at + kPrefetchBytes);
      }
      Isa::stream(dst + (i * kDstSize), next_vector(src + (i * kSrcSize)));
    }
  }
};

template <class Isa, NumberType To, NumberType... From>
static constexpr void add_pairs(NumberKernels& kernels) {
  constexpr auto kTo = static_cast<std::size_t>(To);
  ((kernels.cast[kTo][static_cast<std::size_t>(From)] = CommonPair<Isa, To, From>::convert), ...);
  ((kernels.stream[kTo][static_cast<std::size_t>(From)] = CommonPair<Isa, To, From>::stream), ...);
}

/// `float64` goes only to `float32`, because a smaller type would be rounded twice.
template <class Isa>
static constexpr NumberKernels with_common_pairs(NumberKernels kernels) {
  using enum NumberType;
  add_pairs<Isa, Float32, Int8, UInt8, Int16, UInt16, Float8E4M3Fn, Float8E5M2, Float16, BFloat16,
            Float64>(kernels);
  add_pairs<Isa, BFloat16, Int8, UInt8, Int16, UInt16, Float8E4M3Fn, Float8E5M2, Float16, Float32>(
      kernels);
  add_pairs<Isa, Float16, Int8, UInt8, Int16, UInt16, Float8E4M3Fn, Float8E5M2, BFloat16, Float32>(
      kernels);
  kernels.stream_lines = [](std::byte* dst, const std::byte* src, std::int64_t nbytes) {
    for (std::int64_t i = 0; i < nbytes; i += sizeof(typename Isa::Bits)) {
      Isa::stream(dst + i,
                  reinterpret_cast<typename Isa::Bits>(Isa::template decode<Float32>(src + i)));
    }
  };
  return kernels;
}

}  // namespace devferry::detail::hostcopy::numbers

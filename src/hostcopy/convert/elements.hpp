#pragma once

// What each `ConversionStep` does to one element. The functions have no branches that a compiler
// cannot turn into selects, so that loops over them become vector code. They are `static` so that
// each instruction set gets its own copy.
//
// They assume the default floating-point mode: round to nearest, and keep subnormals.

#include <cstdint>
#include <limits>
#include <tuple>
#include <type_traits>

#include "layout/number_types.hpp"
#include "layout/small_float.hpp"

namespace devferry::detail::hostcopy::numbers {

template <class Part>
struct Complex {
  Part real;
  Part imag;
};

/// How an element is held. `bool` and the small floats are held as their bits.
template <NumberType Type>
using Stored = std::tuple_element_t<
    static_cast<std::size_t>(Type),
    std::tuple<std::uint8_t, std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t,
               std::uint16_t, std::uint32_t, std::uint64_t, std::uint8_t, std::uint8_t,
               std::uint8_t, std::uint8_t, std::uint8_t, std::uint16_t, std::uint16_t, float,
               double, Complex<float>, Complex<double>>>;

inline constexpr std::uint32_t kFloatInfinity = 0x7f800000;
inline constexpr std::uint32_t kFloatNan = 0x7fc00000;

static inline std::uint32_t bits_of(float value) {
  return __builtin_bit_cast(std::uint32_t, value);
}
static inline float float_of(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

template <class To, class From>
static inline To plain_cast(From value) {
  return static_cast<To>(value);
}

template <class From>
static inline std::uint8_t to_bool(From value) {
  return value != 0 ? 1 : 0;
}

template <class Part>
static inline std::uint8_t complex_to_bool(Complex<Part> value) {
  return to_bool(value.real) | to_bool(value.imag);
}

template <class Part>
static inline Part real_part(Complex<Part> value) {
  return value.real;
}

template <class Part>
static inline Complex<Part> to_complex(Part value) {
  return {value, 0};
}

template <class Word>
static inline Word reverse_bytes(Word word) {
  if constexpr (sizeof word == 2) {
    return __builtin_bswap16(word);
  } else if constexpr (sizeof word == 4) {
    return __builtin_bswap32(word);
  } else {
    return __builtin_bswap64(word);
  }
}

/// Truncates towards zero, saturates, and gives 0 for NaN.
template <class Integer, class Float>
static inline Integer to_integer(Float value) {
  constexpr Integer kMin = std::numeric_limits<Integer>::min();
  constexpr Integer kMax = std::numeric_limits<Integer>::max();
  constexpr auto kLow = static_cast<Float>(kMin);
  constexpr auto kHigh = static_cast<Float>(kMax);  // If this rounds, it rounds up.
  const Float number = __builtin_isnan(value) ? 0 : value;
  const Float raised = number > kLow ? number : kLow;
  if constexpr (sizeof(Integer) < sizeof(Float)) {
    return static_cast<Integer>(raised < kHigh ? raised : kHigh);
  } else {
    const auto inside = static_cast<Integer>(raised < kHigh ? raised : 0);
    return inside | (raised < kHigh ? 0 : kMax);
  }
}

static inline float double_to_odd_float(double value) {
  const auto nearest = static_cast<float>(value);
  const double back = nearest;
  const std::uint32_t too_far = __builtin_fabs(back) > __builtin_fabs(value) ? 1 : 0;
  return float_of((bits_of(nearest) - too_far) | (back != value ? 1 : 0));
}

template <class Integer>
static inline float integer_to_odd_float(Integer value) {
  using Bits = std::make_unsigned_t<Integer>;
  const auto bits = static_cast<Bits>(value);
  Bits dropped = (value > 0 || std::is_unsigned_v<Integer> ? bits : ~bits) >> 24;
  dropped |= dropped >> 1;
  dropped |= dropped >> 2;
  dropped |= dropped >> 4;
  if constexpr (sizeof value == 8) {
    dropped |= dropped >> 8;
    dropped |= dropped >> 16;
    dropped |= dropped >> 32;
  }
  return static_cast<float>(static_cast<Integer>((bits | ((bits & dropped) + dropped)) & ~dropped));
}

static inline float from_bfloat16(std::uint16_t bits) {
  return float_of(std::uint32_t{bits} << 16);
}

static inline std::uint16_t to_bfloat16(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  return static_cast<std::uint16_t>((__builtin_isnan(value) ? bits | kFloatNan : rounded) >> 16);
}

/// `float8_e8m0fnu` is only an exponent: it has no sign, no zero and no subnormals.
static inline float from_e8m0(std::uint8_t byte) {
  const std::uint32_t bits = byte;
  return float_of(bits << 23 | (bits == 0 || bits == 0xff ? 0x400000 : 0));
}

/// Ties round up. Positive numbers below the range give the smallest value, and all else NaN.
static inline std::uint8_t to_e8m0(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t rounded = bits < 0x600000 ? 0 : (bits + 0x400000) >> 23;
  return static_cast<std::uint8_t>(bits - 1 < kFloatInfinity ? rounded : 0xff);
}

/// For the small floats that have fewer exponent bits than `float`.
template <NumberType Type>
static inline float from_small_float(Stored<Type> stored) {
  constexpr SmallFloat kForm = small_float(Type);
  const std::uint32_t bits = stored;
  const std::uint32_t magnitude = bits & (kForm.sign - 1);
  const float subnormal =
      static_cast<float>(static_cast<std::int32_t>(magnitude)) * float_of(kForm.smallest);
  std::uint32_t result = magnitude >> kForm.mantissa_bits == 0
                             ? bits_of(subnormal)
                             : (magnitude << kForm.shift) + kForm.rebias;
  if constexpr (kForm.specials == Specials::Ieee) {
    result |= magnitude >= kForm.overflow ? kFloatInfinity : 0;
  } else {
    result = (kForm.specials == Specials::AllOnesNan ? magnitude : bits) == kForm.nan ? kFloatNan
                                                                                      : result;
  }
  return float_of(result | (bits & kForm.sign) << kForm.sign_shift);
}

template <NumberType Type>
static inline Stored<Type> to_small_float(float value) {
  constexpr SmallFloat kForm = small_float(Type);
  const std::uint32_t sign = bits_of(value) >> kForm.sign_shift & kForm.sign;
  const std::uint32_t magnitude = bits_of(value) & 0x7fffffff;
  const std::uint32_t subnormal =
      bits_of(float_of(magnitude) + float_of(kForm.rounder)) - kForm.rounder;
  const std::uint32_t normal =
      (magnitude - kForm.rebias + kForm.below_half + (magnitude >> kForm.shift & 1)) >> kForm.shift;
  std::uint32_t result = magnitude < kForm.smallest_normal ? subnormal : normal;
  result = result < kForm.overflow ? result : kForm.overflow;
  if constexpr (kForm.specials == Specials::Ieee) {
    result = magnitude > kFloatInfinity ? kForm.nan : result;
  }
  const bool is_unsigned = kForm.specials == Specials::NegativeZeroNan && result == 0;
  return static_cast<Stored<Type>>(is_unsigned ? 0 : result | sign);
}

}  // namespace devferry::detail::hostcopy::numbers

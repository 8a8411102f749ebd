#pragma once

// What each `NumberType` is. Code built for a wider instruction set may use these only in constant
// expressions.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "layout/conversion.hpp"

namespace devferry::detail {

/// In the order of NumPy's "same_kind" rule, which allows a cast to the same or a later kind.
enum class NumberKind : std::uint8_t { Bool, Unsigned, Signed, Float, Complex };

/// Which bit patterns of a floating-point type are not ordinary numbers.
enum class Specials : std::uint8_t {
  Ieee,            ///< The highest exponent holds the infinities and NaN.
  AllOnesNan,      ///< No infinities. NaN has every exponent and mantissa bit set.
  NegativeZeroNan  ///< No infinities. NaN takes the place of -0.
};

struct NumberTraits {
  std::string_view name;
  NumberKind kind;
  std::uint8_t size;
  // For floating-point types only:
  std::uint8_t mantissa_bits = 0;
  std::uint16_t bias = 0;
  Specials specials = Specials::Ieee;
};

inline constexpr std::size_t kNumberTypeCount = 20;

/// In the order of `NumberType`.
inline constexpr std::array<NumberTraits, kNumberTypeCount> kNumberTraits = {{
    {"bool", NumberKind::Bool, 1},
    {"int8", NumberKind::Signed, 1},
    {"int16", NumberKind::Signed, 2},
    {"int32", NumberKind::Signed, 4},
    {"int64", NumberKind::Signed, 8},
    {"uint8", NumberKind::Unsigned, 1},
    {"uint16", NumberKind::Unsigned, 2},
    {"uint32", NumberKind::Unsigned, 4},
    {"uint64", NumberKind::Unsigned, 8},
    {"float8_e4m3fn", NumberKind::Float, 1, 3, 7, Specials::AllOnesNan},
    {"float8_e4m3fnuz", NumberKind::Float, 1, 3, 8, Specials::NegativeZeroNan},
    {"float8_e5m2", NumberKind::Float, 1, 2, 15},
    {"float8_e5m2fnuz", NumberKind::Float, 1, 2, 16, Specials::NegativeZeroNan},
    {"float8_e8m0fnu", NumberKind::Float, 1, 0, 127, Specials::AllOnesNan},
    {"float16", NumberKind::Float, 2, 10, 15},
    {"bfloat16", NumberKind::Float, 2, 7, 127},
    {"float32", NumberKind::Float, 4, 23, 127},
    {"float64", NumberKind::Float, 8, 52, 1023},
    {"complex64", NumberKind::Complex, 8},
    {"complex128", NumberKind::Complex, 16},
}};

constexpr const NumberTraits& traits_of(NumberType type) {
  return kNumberTraits[static_cast<std::size_t>(type)];
}

constexpr bool is_integer(NumberType type) {
  return traits_of(type).kind == NumberKind::Signed || traits_of(type).kind == NumberKind::Unsigned;
}

constexpr bool is_complex(NumberType type) { return traits_of(type).kind == NumberKind::Complex; }

/// The floating-point types of one and two bytes. `float32` holds all their values.
constexpr bool is_small_float(NumberType type) {
  return traits_of(type).kind == NumberKind::Float && traits_of(type).size < 4;
}

/// The type of a complex number's two parts. For other types, the type itself.
constexpr NumberType part_type(NumberType type) {
  if (type == NumberType::Complex64) return NumberType::Float32;
  return type == NumberType::Complex128 ? NumberType::Float64 : type;
}

}  // namespace devferry::detail

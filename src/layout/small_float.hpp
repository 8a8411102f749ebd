#pragma once

#include <cstdint>

#include "layout/number_types.hpp"

namespace devferry::detail {

/// The constants for converting between `float32` and a type with a sign and fewer exponent bits:
/// `float16`, and each `float8` type but `float8_e8m0fnu`.
struct SmallFloat {
  Specials specials;
  std::uint32_t mantissa_bits;
  std::uint32_t shift;       ///< How many more mantissa bits `float32` has.
  std::uint32_t sign_shift;  ///< How much higher its sign bit is.

  // In the bits of the small type:
  std::uint32_t sign;
  std::uint32_t overflow;  ///< Follows the largest number: infinity if there is one, or else NaN.
  std::uint32_t nan;

  // In the bits of `float32`:
  std::uint32_t rebias;      ///< The difference between the exponents of one number.
  std::uint32_t below_half;  ///< Just under half of the small type's last place.
  std::uint32_t smallest;
  std::uint32_t smallest_normal;
  /// A number whose last place is `smallest`. Adding it rounds a value to a subnormal of the small
  /// type, which the low bits of the sum then hold.
  std::uint32_t rounder;
};

constexpr SmallFloat small_float(NumberType type) {
  const NumberTraits& traits = traits_of(type);
  const std::uint32_t mantissa = traits.mantissa_bits;
  const std::uint32_t sign = 1U << ((8U * traits.size) - 1);
  const std::uint32_t rebias = (127U - traits.bias) << 23;
  const std::uint32_t smallest = rebias + (1U << 23) - (mantissa << 23);
  std::uint32_t overflow = traits.specials == Specials::AllOnesNan ? sign - 1 : sign;
  std::uint32_t nan = overflow;
  if (traits.specials == Specials::Ieee) {
    overflow = sign - (1U << mantissa);
    nan = overflow | 1U << (mantissa - 1);
  }
  return {.specials = traits.specials,
          .mantissa_bits = mantissa,
          .shift = 23 - mantissa,
          .sign_shift = 32 - (8U * traits.size),
          .sign = sign,
          .overflow = overflow,
          .nan = nan,
          .rebias = rebias,
          .below_half = (1U << (22 - mantissa)) - 1,
          .smallest = smallest,
          .smallest_normal = rebias + (1U << 23),
          .rounder = smallest + (23U << 23)};
}

}  // namespace devferry::detail

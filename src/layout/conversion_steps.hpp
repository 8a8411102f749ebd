#pragma once

// Breaks each of the 380 conversions into a few simple steps, mostly to and from `float32`. The
// host and the devices implement the steps, and not the pairs.
//
// A conversion rounds once, as NumPy and ml_dtypes do. So where a value passes through `float32` on
// its way to a smaller type, it is first "rounded to odd": the bits that do not fit are dropped,
// and the last bit that is kept is set if any of them was. The last step then rounds as if it saw
// the exact value.

#include <cstdint>

#include "layout/number_types.hpp"

namespace devferry::detail {

enum class StepKind : std::uint8_t {
  Cast,          ///< Gives the value that a conversion between the two types gives.
  OddFloat32,    ///< To `float32`, rounding to odd.
  ReverseBytes,  ///< Changes the byte order, and not the type.
};

struct ConversionStep {
  StepKind kind;
  NumberType to;
  NumberType from;
};

/// With the changes of byte order.
inline constexpr int kMaxConversionSteps = 6;

/// The first step from one type to another.
constexpr ConversionStep first_step(NumberType to, NumberType from) {
  using enum NumberType;
  const auto cast = [from](NumberType next) { return ConversionStep{StepKind::Cast, next, from}; };
  if (from == Bool) return cast(UInt8);
  if (is_small_float(from)) return cast(Float32);
  if (to == Bool) return cast(Bool);
  if (is_complex(from)) return cast(is_complex(to) ? to : part_type(from));
  if (from == part_type(to)) return cast(to);
  if (from == Float32) return cast(part_type(to));
  if (is_integer(from) && is_integer(to)) return cast(to);
  if (traits_of(from).size < 4) return cast(Float32);
  if (traits_of(to).size < 4) return {StepKind::OddFloat32, Float32, from};
  return cast(part_type(to));
}

/// Calls `visit` with each step of a conversion, in order. `has_cast_from(type)` says whether the
/// caller can go from `type` straight to the destination's type, in place of the remaining steps.
template <class HasCast, class Visit>
constexpr void for_each_step(const Conversion& conversion, const HasCast& has_cast_from,
                             const Visit& visit) {
  NumberType type = conversion.src.type;
  if (conversion.src.swapped) visit(ConversionStep{StepKind::ReverseBytes, type, type});
  while (type != conversion.dst.type) {
    const ConversionStep step = has_cast_from(type)
                                    ? ConversionStep{StepKind::Cast, conversion.dst.type, type}
                                    : first_step(conversion.dst.type, type);
    visit(step);
    type = step.to;
  }
  if (conversion.dst.swapped) visit(ConversionStep{StepKind::ReverseBytes, type, type});
}

static_assert([] {
  for (std::size_t pair = 0; pair < kNumberTypeCount * kNumberTypeCount; ++pair) {
    const auto to = static_cast<NumberType>(pair / kNumberTypeCount);
    const auto from = static_cast<NumberType>(pair % kNumberTypeCount);
    int count = 0;
    for_each_step(
        {{to, 0, true}, {from, 0, true}}, [](NumberType) { return false; },
        [&](ConversionStep) { ++count; });
    if (count > kMaxConversionSteps) return false;
  }
  return true;
}());

}  // namespace devferry::detail

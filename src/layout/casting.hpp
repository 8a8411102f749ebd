#pragma once

// Decides whether a copy may go from one element type to another, and how.

#include <optional>
#include <string>
#include <string_view>

#include "devferry/casting.hpp"
#include "devferry/dtype.hpp"
#include "layout/conversion.hpp"

namespace devferry::detail {

/// NumPy's spelling, such as "same_kind".
std::string_view name_of(Casting casting);

/// Nothing if copies cannot convert to or from the type.
std::optional<NumberFormat> number_format(const DType& dtype);

/// The conversion between two different number types, if `casting` allows it.
std::optional<Conversion> find_conversion(const DType& dst, const DType& src, Casting casting);

/// The conversion that a copy needs, or nothing if the types differ at most in byte order. Throws
/// `TypeError`, with a message that starts with `operation`, if `casting` refuses the pair.
std::optional<Conversion> require_cast(const DType& dst, const DType& src, Casting casting,
                                       std::string_view operation);

/// Such as "uint8 to bfloat16" or "swapped int16 to float32". No two conversions have the same.
std::string describe(const Conversion& conversion);

}  // namespace devferry::detail

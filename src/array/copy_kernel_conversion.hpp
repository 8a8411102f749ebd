#pragma once

#include <string>

#include "layout/conversion.hpp"

namespace devferry::detail {

/// Portable kernel source that defines `dst_item dv_convert(src_item value)` and nothing else. The
/// caller first defines `src_item` and `dst_item`, as the unsigned types from `dv_u8` to `dv_u128`
/// that have the two sizes.
///
/// The function gives the same bits as the host's `Converter`, NaN payloads aside. It needs no
/// `double` or `half`, and is exact on devices that flush subnormal floats.
std::string conversion_source(const Conversion& conversion);

/// Portable kernel source that defines a function `name` from the bits of one real type to those of
/// another, with the same results.
std::string conversion_function(const std::string& name, NumberType to, NumberType from);

}  // namespace devferry::detail

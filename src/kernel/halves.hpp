#pragma once

#include <string>
#include <string_view>

namespace devferry::detail {

/// Returns the source of the 16-bit floating-point types and conversions that `source` mentions.
/// `dv_f16` and `dv_bf16` hold bits. `dv_f32_from_f16` widens one, and `dv_f16_from_f32` rounds to
/// one, as do its forms for `f64`, `i64` and `u64`. The results are those of a converting copy.
std::string half_functions(std::string_view source);

}  // namespace devferry::detail

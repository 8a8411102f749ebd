#pragma once

// The number types that devferry knows by name, with their codes in other formats. A new type is
// one more row.

#include <array>
#include <cstdint>
#include <string_view>

#include "devferry/dtype.hpp"

namespace devferry::detail {

struct StandardType {
  std::string_view name;  ///< As in NumPy or ml_dtypes.
  DType::Kind kind;
  std::uint8_t bits;
  std::uint8_t dlpack_code;           ///< A `DLDataTypeCode`.
  std::string_view safetensors_code;  ///< Empty if safetensors lacks the type.

  /// The type in the host's byte order. Null if an element is smaller than a byte: a file may hold
  /// such a tensor, but an array cannot.
  const DType* dtype() const;
};

/// Searched in order, so the common types come first.
inline constexpr std::array kStandardTypes = [] {
  using enum DType::Kind;
  return std::to_array<StandardType>({
      {"float32", Float, 32, 2, "F32"},
      {"float64", Float, 64, 2, "F64"},
      {"float16", Float, 16, 2, "F16"},
      {"bfloat16", Float, 16, 4, "BF16"},
      {"int64", Signed, 64, 0, "I64"},
      {"int32", Signed, 32, 0, "I32"},
      {"int16", Signed, 16, 0, "I16"},
      {"int8", Signed, 8, 0, "I8"},
      {"uint8", Unsigned, 8, 1, "U8"},
      {"uint16", Unsigned, 16, 1, "U16"},
      {"uint32", Unsigned, 32, 1, "U32"},
      {"uint64", Unsigned, 64, 1, "U64"},
      {"bool", Bool, 8, 6, "BOOL"},
      {"complex64", Complex, 64, 5, "C64"},
      {"complex128", Complex, 128, 5, ""},
      {"float8_e3m4", Float, 8, 7, ""},
      {"float8_e4m3", Float, 8, 8, ""},
      {"float8_e4m3b11fnuz", Float, 8, 9, ""},
      {"float8_e4m3fn", Float, 8, 10, "F8_E4M3"},
      {"float8_e4m3fnuz", Float, 8, 11, "F8_E4M3FNUZ"},
      {"float8_e5m2", Float, 8, 12, "F8_E5M2"},
      {"float8_e5m2fnuz", Float, 8, 13, "F8_E5M2FNUZ"},
      {"float8_e8m0fnu", Float, 8, 14, "F8_E8M0"},
      {"float6_e2m3fn", Float, 6, 15, "F6_E2M3"},
      {"float6_e3m2fn", Float, 6, 16, "F6_E3M2"},
      {"float4_e2m1fn", Float, 4, 17, "F4"},
  });
}();

/// The row for `dtype`, whichever byte order it has. Null if it is not a standard type.
const StandardType* standard_type(const DType& dtype);

}  // namespace devferry::detail

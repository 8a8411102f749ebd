#pragma once

// The element types that a copy can convert between. This is plain data, so that code built for a
// wider instruction set may include it.

#include <cstdint>

namespace devferry::detail {

enum class NumberType : std::uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float8E4M3Fn,
  Float8E4M3Fnuz,
  Float8E5M2,
  Float8E5M2Fnuz,
  Float8E8M0Fnu,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex64,
  Complex128,
};

/// How the elements on one side of a conversion are stored.
struct NumberFormat {
  NumberType type;
  std::uint8_t size;  ///< In bytes.
  bool swapped;       ///< Not in the host's byte order. Always false for one byte.

  friend bool operator==(const NumberFormat&, const NumberFormat&) = default;
};

/// A change of type. The two types differ, because a plan swaps bytes without a conversion.
struct Conversion {
  NumberFormat dst;
  NumberFormat src;

  friend bool operator==(const Conversion&, const Conversion&) = default;
};

}  // namespace devferry::detail

#pragma once

#include <cstdint>
#include <stdexcept>

#include "support/text.hpp"

namespace devferry::detail {

inline constexpr std::int64_t kKiB = std::int64_t{1} << 10;
inline constexpr std::int64_t kMiB = std::int64_t{1} << 20;

/// Returns `a + b`. Throws `std::invalid_argument` on overflow.
inline std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) {
    fail<std::invalid_argument>("a size or offset is too big: ", a, " + ", b, " overflows 64 bits");
  }
  return sum;
}

/// Returns `a * b`. Throws `std::invalid_argument` on overflow.
inline std::int64_t checked_mul(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    fail<std::invalid_argument>("a size or offset is too big: ", a, " * ", b, " overflows 64 bits");
  }
  return product;
}

/// Divides, rounding up. Requires `a >= 0` and `b > 0`.
constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return (a / b) + (a % b != 0 ? 1 : 0);
}

constexpr std::int64_t round_up(std::int64_t a, std::int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace devferry::detail

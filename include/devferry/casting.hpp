#pragma once

#include <cstdint>

namespace devferry {

/// Which changes of element type a copy may make. These are NumPy's rules, and each allows all that
/// the one before it does. `Equiv` is the default, and so is also the value of `Casting{}`.
enum class Casting : std::int8_t {
  No = -1,       ///< None.
  Equiv = 0,     ///< Only the byte order.
  Safe = 1,      ///< Those that NumPy counts as keeping every value, such as `int16` to `float32`.
  SameKind = 2,  ///< Also those within a kind or to a higher one, such as `float64` to `float16`.
  Unsafe = 3,    ///< Any between number types, such as `float32` to `uint8`.
};

}  // namespace devferry

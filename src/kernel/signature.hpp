#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "devferry/dtype.hpp"
#include "devferry/layout.hpp"
#include "runtime/access.hpp"

namespace devferry::detail {

struct Parameter {
  enum class Form : std::uint8_t {
    Number,
    Array,    ///< The data, then its offset, shape and strides.
    Pointer,  ///< The first of an array's elements in C order.
  };

  DType dtype;
  char letter = '\0';  ///< NumPy's kind, for the types that a number may have.
  Form form = Form::Number;
  std::size_t rank = 0;
  Order order = Order::Keep;  ///< `Keep` takes any strides.
  Mode mode = Mode::ReadWrite;
};

/// Numba's notation, such as "f8(f8)" or "void(float32[:, ::1], int32)", with three additions:
/// "float32*" is a pointer, "const" marks memory that is only read, and "out" memory of which every
/// element is written and none read.
struct Signature {
  /// Throws `std::invalid_argument` for bad syntax, and `TypeError` for an unknown type.
  static Signature parse(std::string_view text);

  bool names_result = false;
  std::optional<Parameter> result = std::nullopt;  ///< Empty for "void".
  std::vector<Parameter> parameters = {};
};

/// Whether it may be part of a name in C or in a signature.
bool is_word_character(char character);

/// The type of a number by NumPy's kind and size, such as "uint8".
std::string number_name(char letter, std::int64_t itemsize);

std::string to_string(const Parameter& parameter);
std::string to_string(const Signature& signature);

}  // namespace devferry::detail

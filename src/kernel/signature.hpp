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
    Array,    ///< Passed as the data, followed by its offset, shape and strides.
    Pointer,  ///< Passed as a pointer to the first element of a C-contiguous array.
  };

  DType dtype;
  /// NumPy's kind character, such as 'f'. It is zero for a type that cannot be passed by value.
  char letter = '\0';
  Form form = Form::Number;
  std::size_t rank = 0;
  Order order = Order::Keep;  ///< `Keep` accepts any strides.
  Mode mode = Mode::ReadWrite;
};

/// A signature in Numba's notation, such as "f8(f8)" or "void(float32[:, ::1], int32)", with three
/// additions. "float32*" is a pointer, "const" marks memory that the kernel only reads, and "out"
/// marks memory that it overwrites completely and never reads.
struct Signature {
  /// Throws `std::invalid_argument` for bad syntax, and `TypeError` for an unknown type.
  static Signature parse(std::string_view text);

  /// Whether the text starts with a result type or "void", rather than with the parameter list.
  bool declares_result = false;
  std::optional<Parameter> result = std::nullopt;  ///< Empty for "void".
  std::vector<Parameter> parameters = {};
};

/// Whether `character` may be part of an identifier, in C or in a signature.
bool is_word_character(char character);

/// The name of the numeric type with this NumPy kind character and size, such as "uint8".
std::string number_name(char letter, std::int64_t itemsize);

std::string to_string(const Parameter& parameter);
std::string to_string(const Signature& signature);

}  // namespace devferry::detail

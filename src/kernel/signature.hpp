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

  /// How the array may overlap others that have such a rule, if either is written. The more lenient
  /// rule of the two applies.
  enum class Overlap : std::uint8_t {
    Any,
    Unshifted,  ///< Only by being the same view.
    Apart,
  };

  DType dtype;
  /// NumPy's kind character, such as 'f', or 'E' for `bfloat16`. It is zero for a type that
  /// cannot be passed by value.
  char letter = '\0';
  Form form = Form::Number;
  std::size_t rank = 0;
  Order order = Order::Keep;  ///< `Keep` accepts any strides.
  Mode mode = Mode::ReadWrite;
  Overlap overlap = Overlap::Any;
};

/// A signature in Numba's notation, such as "f8(f8)" or "void(float32[:, ::1], int32)", with some
/// additions. "float32*" is a pointer, "const" marks memory that the kernel only reads, and "out"
/// marks memory that it overwrites completely and never reads. "unshifted" or "apart" may follow,
/// for `Parameter::Overlap`. A record is written as its `DType`
/// is named, and one record alone is passed as an array with no axes.
///
/// Python's tuples are passed as their items, and its `None` as nothing. They are written as
/// "tuple(f4, f4)", "tuple Point(x=f4, y=f4)", "enum Color(value=i8)" and "none". A nesting is such
/// text with a `?` in place of each parameter, as in "?, tuple(?, ?)".
struct Signature {
  /// Throws `std::invalid_argument` for bad syntax, and `TypeError` for an unknown type.
  static Signature parse(std::string_view text);

  /// Whether the text starts with a result type or "void", rather than with the parameter list.
  bool declares_result = false;
  std::vector<Parameter> results = {};
  std::string result_nesting = {};  ///< Empty for "void".
  std::vector<Parameter> parameters = {};
  std::string nesting = {};  ///< Empty if each parameter stands alone.

  /// The position, counted from 1, of the caller's argument that is or holds `parameters[index]`.
  std::size_t argument_number(std::size_t index) const;
};

inline constexpr int kMaxTupleDepth = 32;

/// Whether `parameter` is a `float16` or a `bfloat16`, which C holds as plain bits.
inline bool is_half(const Parameter& parameter) {
  return parameter.letter == 'E' || (parameter.letter == 'f' && parameter.dtype.itemsize() == 2);
}

/// The bytes in one unit of an array's offset and strides, as a kernel gets them. Records are
/// counted in bytes, because their size need not divide an address.
std::int64_t stride_unit(const DType& dtype);

/// What the address of each element is a multiple of, inside a kernel. The Python compiler's
/// `Record.alignment` relies on it.
std::int64_t kernel_alignment(const DType& dtype);

/// Whether `character` may be part of an identifier, in C or in a signature.
bool is_word_character(char character);

/// The name of the numeric type with this NumPy kind character and size, such as "uint8".
std::string number_name(char letter, std::int64_t itemsize);

std::string to_string(const Parameter& parameter);
std::string to_string(const Signature& signature);

}  // namespace devferry::detail

#pragma once

#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "devferry/array.hpp"
#include "devferry/dtype.hpp"
#include "devferry/kernel.hpp"

namespace devferry {

/// One process's box of a larger array: `local` holds the elements from index `offset` on, in an
/// array of `shape`. It may be empty.
struct Shard {
  Array local;
  Dims shape;
  Dims offset;
};

/// The contents of a checkpoint: one value, or a container of further trees. A value is a
/// `std::nullptr_t`, `bool`, `std::int64_t`, `double`, `std::complex<double>`, `std::string` (in
/// UTF-8), `Array`, or one of the nested types below.
class Tree {
 public:
  using List = std::vector<Tree>;

  struct Tuple {
    List items;
  };

  /// Keys with their values, in order. A key is a string or an integer.
  using Dict = std::vector<std::pair<Tree, Tree>>;

  /// An integer outside `std::int64_t`, as Python's `hex` prints it: "-0x10000000000000000".
  struct BigInteger {
    std::string hex;
  };

  /// One element of any type: a NumPy scalar.
  struct Scalar {
    DType dtype;
    std::string bytes;
  };

  /// A serialized kernel. It may also contain parts that only Python can use.
  struct Code {
    std::string bytes;

    /// Throws `FormatError` for a Python device function, or a ufunc of several signatures.
    Kernel kernel() const;
  };

  /// The boxes that this process has of one array. A `Shard` becomes a list of one.
  using Shards = std::vector<Shard>;

  Tree(std::nullptr_t = nullptr) : value_(nullptr) {}
  template <std::integral T>
  Tree(T value) : value_(from_integer(value)) {}
  Tree(double value) : value_(value) {}
  Tree(std::complex<double> value) : value_(value) {}
  Tree(std::string value) : value_(std::move(value)) {}
  Tree(const char* value) : value_(std::string(value)) {}
  Tree(BigInteger value) : value_(std::move(value)) {}
  Tree(Scalar value) : value_(std::move(value)) {}
  Tree(Array value) : value_(std::make_shared<const Array>(std::move(value))) {}
  Tree(Shard value) : value_(Shards{std::move(value)}) {}
  template <std::same_as<Shards> T>  // A template, so that `{}` never means this.
  Tree(T value) : value_(std::move(value)) {}
  Tree(Code value) : value_(std::move(value)) {}
  Tree(const Kernel& value) : value_(Code{value.serialize()}) {}
  Tree(List value) : value_(std::move(value)) {}
  Tree(Tuple value) : value_(std::move(value)) {}
  Tree(Dict value) : value_(std::move(value)) {}

  /// The value if it is a `T`, else null.
  template <class T>
  const T* get_if() const {
    if constexpr (std::is_same_v<T, Array>) {
      const auto* boxed = std::get_if<std::shared_ptr<const Array>>(&value_);
      return boxed != nullptr ? boxed->get() : nullptr;
    } else {
      return std::get_if<T>(&value_);
    }
  }

  /// The value. Throws `TypeError` unless it is a `T`.
  template <class T>
  const T& get() const {
    const T* value = get_if<T>();
    if (value == nullptr) fail_type();
    return *value;
  }

  /// A dict's value by its key, or an item of a list or tuple. Throws `std::out_of_range`.
  const Tree& at(std::string_view key) const;
  const Tree& at(std::int64_t key) const;

 private:
  // An array is boxed because it is several times the size of anything else.
  using Value = std::variant<std::nullptr_t, bool, std::int64_t, double, std::complex<double>,
                             std::string, BigInteger, Scalar, std::shared_ptr<const Array>, Code,
                             List, Tuple, Dict, Shards>;

  template <class T>
  static Value from_integer(T value) {
    if constexpr (std::is_same_v<T, bool>) {
      return value;
    } else if constexpr (std::is_signed_v<T>) {
      return std::int64_t{value};
    } else {
      return from_unsigned(value);
    }
  }

  static Value from_unsigned(std::uint64_t value);
  [[noreturn]] void fail_type() const;

  Value value_;
};

}  // namespace devferry

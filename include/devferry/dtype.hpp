#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace devferry {

/// The type of an array's elements: a name, a size, and which of its bytes hold data in what order.
/// A cheap, immutable handle.
class DType {
 public:
  /// A stretch of an element that holds `size / word` numbers of `word` bytes each.
  struct Part {
    std::int64_t offset = 0;
    std::int64_t size = 0;
    std::int64_t word = 1;
    bool swapped = false;  ///< The words are not in the host's byte order.

    friend bool operator==(const Part&, const Part&) = default;
  };

  /// A standard type by its NumPy or ml_dtypes name: "bool", "uint8", "float32", "bfloat16",
  /// "complex64", "float8_e4m3fn" and so on. Throws `TypeError` for any other name.
  explicit DType(std::string_view name);

  /// The standard type of that name, if there is one.
  static std::optional<DType> find(std::string_view name);

  /// Any other fixed-size type, such as a record. `name` identifies it apart from byte order.
  /// Bytes in none of the `parts` are padding, which `copy` does not write.
  static DType custom(std::string name, std::int64_t itemsize, std::vector<Part> parts);

  /// The type of a C++ arithmetic or complex type.
  template <class T>
  static DType of() {
    const std::string bits = std::to_string(8 * sizeof(T));
    if constexpr (std::is_same_v<T, bool>) {
      return DType("bool");
    } else if constexpr (std::is_integral_v<T>) {
      return DType((std::is_signed_v<T> ? "int" : "uint") + bits);
    } else if constexpr (std::is_floating_point_v<T>) {
      return DType("float" + bits);
    } else {
      static_assert(std::is_same_v<T, std::complex<typename T::value_type>>);
      return DType("complex" + bits);
    }
  }

  const std::string& name() const { return description_->name; }
  std::int64_t itemsize() const { return description_->itemsize; }
  std::span<const Part> parts() const { return description_->parts; }
  bool is_native() const { return description_->native; }
  bool has_padding() const { return description_->padded; }

  /// This type in the host's byte order.
  DType native() const;

  /// Whether the two differ in byte order at most.
  bool matches(const DType& other) const;

  friend bool operator==(const DType& a, const DType& b);

 private:
  struct Description {
    std::string name;
    std::int64_t itemsize = 0;
    std::vector<Part> parts;
    bool native = true;
    bool padded = false;
  };

  explicit DType(std::shared_ptr<const Description> description)
      : description_(std::move(description)) {}

  std::shared_ptr<const Description> description_;
};

}  // namespace devferry

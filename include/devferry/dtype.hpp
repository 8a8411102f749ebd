#pragma once

#include <atomic>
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

class DType;

namespace detail {
struct StandardType;
const StandardType* standard_type(const DType& dtype);
}  // namespace detail

/// The type of an array's elements: its kind, name and size, which of its bytes hold data, and in
/// what byte order. A cheap, immutable handle.
class DType {
 public:
  /// The first five are the standard types, in either byte order.
  enum class Kind : std::uint8_t {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
    Record,    ///< Has `fields`.
    Subarray,  ///< Has a `base` and a `shape`. The type of a field such as `float rgb[3]`.
    Opaque,    ///< Anything else, such as a string, a date or a `long double`.
  };

  /// A run of bytes within an element, which holds `size / word` numbers of `word` bytes each.
  struct Part {
    std::int64_t offset = 0;
    std::int64_t size = 0;
    std::int64_t word = 1;
    bool swapped = false;  ///< The words are not in the host's byte order.

    friend bool operator==(const Part&, const Part&) = default;
  };

  struct Field;

  /// A standard type by its NumPy or ml_dtypes name: "bool", "uint8", "float32", "bfloat16",
  /// "complex64", "float8_e4m3fn" and so on. Throws `TypeError` for any other name.
  explicit DType(std::string_view name);

  /// The standard type of that name, if there is one.
  static std::optional<DType> find(std::string_view name);

  /// A record of `itemsize` bytes. Fields may overlap, and bytes outside them are padding. Throws
  /// `TypeError` if a field does not fit, or if a name or title is used twice.
  static DType record(std::vector<Field> fields, std::int64_t itemsize);

  /// A block of `base` elements in C order, for use as a field. Throws `TypeError` for a negative
  /// extent or a size beyond 64 bits. With an empty shape, it returns `base`.
  static DType subarray(const DType& base, std::vector<std::int64_t> shape);

  /// Any fixed-size type, from the three values that a checkpoint stores for it. `name` identifies
  /// the type apart from its byte order. Bytes in none of the `parts` are padding, which `copy`
  /// does not write. If the values describe a standard type, a record or a subarray, the result is
  /// of that kind. Otherwise it is opaque.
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

  Kind kind() const { return description_->kind; }
  /// A record's name spells out its fields: `{'id': int16 at 0, 'rgb': uint8[3] at 2} in 5 bytes`.
  const std::string& name() const { return summary().name; }
  std::int64_t itemsize() const { return description_->itemsize; }
  /// In order of offset.
  std::span<const Part> parts() const { return summary().parts; }
  bool is_native() const { return description_->native; }
  bool has_padding() const { return summary().padded; }

  /// A record's fields, in their declared order. Empty for other kinds.
  std::span<const Field> fields() const;
  /// A subarray's element type. For other kinds, the type itself.
  DType base() const { return description_->base ? DType(description_->base) : *this; }
  /// A subarray's extents. Empty for other kinds.
  std::span<const std::int64_t> shape() const { return description_->shape; }

  /// This type in the host's byte order.
  DType native() const;

  /// Whether the two are equal apart from byte order.
  bool matches(const DType& other) const;

  /// The titles of fields are ignored, here and in `matches`.
  friend bool operator==(const DType& a, const DType& b);

 private:
  /// The type with its nesting flattened away.
  struct Summary {
    std::string name;
    /// The name that `matches` compares: without titles, and with field names quoted in one way.
    std::string plain_name;
    std::vector<Part> parts;
    bool padded = false;

    /// Sorts the parts. Throws `TypeError` if one is not whole words inside `itemsize` bytes.
    Summary(std::string name, std::string plain_name, std::int64_t itemsize,
            std::vector<Part> parts);
  };

  struct Description {
    Kind kind = Kind::Opaque;
    std::int64_t itemsize = 0;
    bool native = true;
    const detail::StandardType* standard = nullptr;
    std::vector<Field> fields;
    std::shared_ptr<const Description> base;
    std::vector<std::int64_t> shape;
    /// Owned. A record or subarray gets it on first use, because most nested types never need one,
    /// and making one at each level would multiply the cost of a deep type.
    mutable std::atomic<const Summary*> summary = nullptr;

    Description(Kind kind, std::int64_t itemsize);
    ~Description();
  };

  explicit DType(std::shared_ptr<const Description> description)
      : description_(std::move(description)) {}

  const Summary& summary() const {
    const Summary* known = description_->summary.load(std::memory_order_acquire);
    return known != nullptr ? *known : summarize();
  }
  const Summary& summarize() const;

  friend const detail::StandardType* detail::standard_type(const DType& dtype);

  std::shared_ptr<const Description> description_;
};

struct DType::Field {
  std::string name;
  DType dtype;
  std::int64_t offset = 0;  ///< In bytes.
  /// NumPy's second name for a field. PyOpenCL's `float4` has the title "x" on its field "s0".
  std::optional<std::string> title = std::nullopt;
};

inline std::span<const DType::Field> DType::fields() const { return description_->fields; }

}  // namespace devferry

#pragma once

// The dictionaries of `__cuda_array_interface__` and `__sycl_usm_array_interface__`.

#include <cstdint>
#include <string>

#include "bindings/common/numpy.hpp"

namespace devferry::python {

/// Throws `TypeError`, naming `what`, unless `value` is a tuple or list of two.
nb::object require_pair(nb::object value, const std::string& what);

/// Reads the fields of an interface dictionary. A malformed field throws `TypeError` or
/// `std::invalid_argument`.
class ArrayInterface {
 public:
  /// `name` is the attribute that `fields` came from.
  ArrayInterface(const char* name, nb::object fields);

  /// Returns `None` if the key is absent.
  nb::object optional(const char* key) const { return fields_.attr("get")(key); }
  nb::object required(const char* key) const;

  std::int64_t version() const;
  ElementType element_type() const;

  /// The "data" field: an address and a read-only flag.
  nb::object data() const;

  /// The layout, relative to the first element. `stride_unit` is the number of bytes that a stride
  /// of 1 stands for.
  Layout layout(std::int64_t itemsize, std::int64_t stride_unit) const;

 private:
  const char* name_;
  nb::object fields_;
};

}  // namespace devferry::python

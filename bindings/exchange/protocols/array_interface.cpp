#include "bindings/exchange/protocols/array_interface.hpp"

#include <stdexcept>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "devferry/error.hpp"
#include "support/arithmetic.hpp"

namespace devferry::python {

nb::object require_pair(nb::object value, const std::string& what) {
  if ((!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) || nb::len(value) != 2) {
    fail<TypeError>(what, " must be a pair, not ", printed(value));
  }
  return value;
}

ArrayInterface::ArrayInterface(const char* name, nb::object fields)
    : name_(name), fields_(std::move(fields)) {
  if (!nb::hasattr(fields_, "get")) {
    fail<TypeError>(name_, " must be a dict, not ", class_name(fields_));
  }
  if (!optional("mask").is_none()) {
    fail<std::invalid_argument>(name_, " has a mask, which is not supported");
  }
}

nb::object ArrayInterface::required(const char* key) const {
  nb::object value = optional(key);
  if (value.is_none()) fail<std::invalid_argument>(name_, " has no '", key, "'");
  return value;
}

std::int64_t ArrayInterface::version() const {
  return to_integer(required("version"), "the interface's version");
}

ElementType ArrayInterface::element_type() const {
  ElementType plain = ElementType::parse(required("typestr"));
  const nb::object descr = optional("descr");
  if (descr.is_none() || to_text(plain.numpy.attr("kind"), "kind") != "V") return plain;
  const nb::object record = nb::module_::import_("numpy.lib.format").attr("descr_to_dtype")(descr);
  // A `descr` with a single unnamed entry, as for bfloat16, means opaque bytes rather than padding.
  const nb::object names = record.attr("names");
  if (names.is_none() || nb::len(names) == 0) return plain;
  ElementType type = ElementType::of(record);
  if (type.core.itemsize() != plain.core.itemsize()) {
    fail<std::invalid_argument>(name_, " has a descr and a typestr of different sizes");
  }
  return type;
}

nb::object ArrayInterface::data() const {
  return require_pair(required("data"), concat(name_, "'s data"));
}

Layout ArrayInterface::layout(std::int64_t itemsize, std::int64_t stride_unit) const {
  Dims shape = to_dims(required("shape"), "shape");
  const nb::object given = optional("strides");
  if (given.is_none()) return Layout::compact(std::move(shape), itemsize);
  Dims strides = to_dims(given, "strides");
  for (std::int64_t& stride : strides) stride = detail::checked_mul(stride, stride_unit);
  return {std::move(shape), std::move(strides), itemsize};
}

}  // namespace devferry::python

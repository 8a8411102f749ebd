#include "bindings/kernels/kernel_arguments.hpp"

#include <stdexcept>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/common/objects.hpp"
#include "bindings/exchange/values.hpp"
#include "kernel/signature.hpp"

// The NumPy scalar macros need what numpy.hpp has set up.
#include <numpy/arrayscalars.h>

namespace devferry::python {
namespace {

using Number = Kernel::Argument::Number;

/// Room for 16,384 plain items. Each `t = (t, t)` doubles their number.
constexpr std::size_t kMaxNestingText = std::size_t{3} * 16400;

Number to_integer_number(nb::handle value, std::size_t position) {
  int overflow = 0;
  const std::int64_t small = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow == 0) return {'i', sizeof small, small};
  const std::uint64_t large = PyLong_AsUnsignedLongLong(value.ptr());
  if (PyErr_Occurred() == nullptr) return {'u', sizeof large, large};
  PyErr_Clear();
  fail<std::invalid_argument>("kernel argument ", position, " does not fit 64 bits");
}

std::complex<double> to_complex(nb::handle value) {
  const Py_complex parts = PyComplex_AsCComplex(value.ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return {parts.real, parts.imag};
}

Number to_numpy_number(nb::handle value, std::size_t position) {
  if (PyArray_IsScalar(value.ptr(), Float)) {
    return {'f', sizeof(float), std::complex<double>(PyArrayScalar_VAL(value.ptr(), Float))};
  }
  const nb::object dtype =
      checked(reinterpret_cast<PyObject*>(PyArray_DescrFromScalar(value.ptr())));
  const auto* description = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  Number number{description->kind, PyDataType_ELSIZE(description)};
  const std::int64_t part_size = number.itemsize / (number.letter == 'c' ? 2 : 1);
  if (number.letter == 'b') {
    number.value = std::uint64_t{PyObject_IsTrue(value.ptr()) == 1};
  } else if (number.letter == 'i' || number.letter == 'u') {
    number.value = to_integer_number(checked(PyNumber_Index(value.ptr())), position).value;
  } else if ((number.letter == 'f' || number.letter == 'c') && part_size >= 2 && part_size <= 8) {
    number.value = to_complex(value);
  } else if (const DType* type = plain_number_type(dtype); type && type->name() == "bfloat16") {
    number = {'E', 2, to_complex(checked(PyNumber_Float(value.ptr())))};
  } else {
    fail<TypeError>("kernel argument ", position, " is a ", class_name(value),
                    ", which kernels lack; convert it first");
  }
  return number;
}

/// Converts a number, or an array that is not a devferry `Array`. `position` counts from 1.
Kernel::Argument to_argument(nb::handle value, std::size_t position) {
  PyObject* const object = value.ptr();
  // A record that was taken from an array is a view of it, and so is this array.
  if (PyArray_IsScalar(object, Void)) return to_argument(as_ndarray(value), position);
  if (PyArray_IsScalar(object, Generic)) return to_numpy_number(value, position);
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_Check(object)) return to_integer_number(value, position);
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (PyComplex_Check(object)) return to_complex(value);
  if (is_masked(value)) {
    fail<TypeError>("kernel argument ", position, " is a masked array, whose mask a kernel ",
                    "would ignore; pass its `.filled(value)` or `.data`");
  }
  std::optional<Imported> imported = try_import_values(value);
  if (!imported) {
    fail<TypeError>("kernel argument ", position, " must be a number or an array, not ",
                    class_name(value), PyList_Check(object) ? "; pass a tuple or an array" : "");
  }
  const bool is_foreign_host_memory =
      imported->array.device().backend() == "cpu" && instance<PyBuffer>(value) == nullptr;
  return is_foreign_host_memory ? Kernel::Argument::from_host(std::move(imported->array))
                                : std::move(imported->array);
}

/// A member of an enum that is also a number, such as an `IntEnum`, is passed as that number.
bool is_plain_enum(nb::handle value) {
  PyObject* const object = value.ptr();
  // An enum's class has a metaclass. Testing that first keeps imports away from most launches.
  return !Py_IS_TYPE(Py_TYPE(object), &PyType_Type) && instance<PyArray>(value) == nullptr &&
         !PyLong_Check(object) && !PyFloat_Check(object) && !PyComplex_Check(object) &&
         !PyArray_IsScalar(object, Generic) && is_instance_of(value, "enum", "Enum");
}

bool is_leaf(nb::handle value) {
  return !value.is_none() && !PyTuple_Check(value.ptr()) && !is_plain_enum(value);
}

void add_leaf(std::vector<Kernel::Argument>& leaves, nb::handle value, std::size_t position) {
  if (const PyArray* own = instance<PyArray>(value)) {
    leaves.emplace_back(own->core());
  } else {
    leaves.push_back(to_argument(value, position));
  }
}

/// Adds the leaves of `value`, and returns its nesting.
std::string add_tree(std::vector<Kernel::Argument>& leaves, nb::handle value, std::size_t position,
                     int depth) {
  if (value.is_none()) return "none";
  if (is_leaf(value)) {
    add_leaf(leaves, value, position);
    return "?";
  }
  if (depth == detail::kMaxTupleDepth) {
    fail<TypeError>("kernel argument ", position, " has over ", depth, " tuples inside each other");
  }
  const std::string name = to_text(value.type().attr("__name__"), "a class's name");
  if (is_plain_enum(value)) {
    return detail::concat(
        "enum ", name, "(value=", add_tree(leaves, value.attr("value"), position, depth + 1), ')');
  }
  const nb::object fields = nb::getattr(value, "_fields", nb::none());
  std::string nesting = fields.is_none() ? "tuple(" : detail::concat("tuple ", name, '(');
  std::size_t count = 0;
  for (const nb::handle item : nb::borrow<nb::tuple>(value)) {
    if (count > 0) nesting += ", ";
    if (!fields.is_none()) nesting += to_text(fields[count], "a field's name") + '=';
    nesting += add_tree(leaves, item, position, depth + 1);
    ++count;
  }
  if (nesting.size() > kMaxNestingText) {
    fail<TypeError>("kernel argument ", position, " has too many items; pass an array");
  }
  return nesting + ')';
}

}  // namespace

KernelArguments::KernelArguments(const nb::tuple& values) {
  leaves.reserve(values.size());
  bool is_flat = true;
  for (const nb::handle value : values) is_flat = is_flat && is_leaf(value);
  std::size_t position = 0;
  for (const nb::handle value : values) {
    if (is_flat) {
      add_leaf(leaves, value, ++position);
    } else {
      if (position > 0) nesting += ", ";
      nesting += add_tree(leaves, value, ++position, 0);
    }
  }
}

bool is_masked(nb::handle value) {
  return PyArray_Check(value.ptr()) && !PyArray_CheckExact(value.ptr()) &&
         is_instance_of(value, "numpy.ma", "MaskedArray");
}

}  // namespace devferry::python

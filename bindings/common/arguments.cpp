#include "bindings/common/arguments.hpp"

#include <stdexcept>

#include "devferry/error.hpp"
#include "layout/axis_orders.hpp"
#include "layout/casting.hpp"

namespace devferry::python {
namespace {

/// `overflow` is set to the sign of a value that does not fit.
std::int64_t read_integer(nb::handle value, const char* what, int& overflow) {
  if (PyIndex_Check(value.ptr()) == 0 || PyBool_Check(value.ptr())) {
    fail<TypeError>(what, " must be an integer, not ", class_name(value));
  }
  return PyLong_AsLongLongAndOverflow(checked(PyNumber_Index(value.ptr())).ptr(), &overflow);
}

/// "A" is allowed if `layout` is given.
Order read_order(nb::handle value, bool allow_keep, const Layout* layout) {
  const std::string name = to_text(value, "order");
  if (name == "C") return Order::C;
  if (name == "F") return Order::Fortran;
  if (name == "K" && allow_keep) return Order::Keep;
  if (name == "A" && layout != nullptr) return detail::closest_order(*layout);
  fail<std::invalid_argument>("order must be ", allow_keep ? "'K', " : "",
                              layout != nullptr ? "'A', " : "", "'C' or 'F', not ", printed(value));
}

}  // namespace

std::int64_t to_integer(nb::handle value, const char* what) {
  int overflow = 0;
  const std::int64_t number = read_integer(value, what, overflow);
  if (overflow != 0)
    fail<std::invalid_argument>(what, " ", printed(value), " does not fit 64 bits");
  return number;
}

std::int64_t to_size(nb::handle value, const char* what) {
  int overflow = 0;
  read_integer(value, what, overflow);
  if (overflow > 0) fail<OutOfMemoryError>("cannot allocate ", printed(value), " bytes");
  return to_integer(value, what);
}

void* to_pointer(nb::handle value, std::int64_t nbytes) {
  if (!value.is_none()) return reinterpret_cast<void*>(to_integer(value, "ptr"));
  if (nbytes > 0) fail<TypeError>("ptr is None: that memory has no address, so pass its Buffer");
  return nullptr;
}

std::optional<bool> to_optional_bool(nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(static_cast<bool>(nb::bool_(value)));
}

std::string to_text(nb::handle value, const char* what) {
  if (!PyUnicode_Check(value.ptr()))
    fail<TypeError>(what, " must be a str, not ", class_name(value));
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

Dims to_dims(nb::handle value, const char* what) {
  const Py_ssize_t count = PySequence_Check(value.ptr()) != 0 ? PySequence_Size(value.ptr()) : -1;
  if (count < 0) {
    PyErr_Clear();  // A 0-d array is a sequence without a length.
    return {to_integer(value, what)};
  }
  if (static_cast<std::size_t>(count) > kMaxRank) {
    fail<std::invalid_argument>(what, " has ", count, " entries, but an array has at most 64 axes");
  }
  Dims dims;
  for (Py_ssize_t i = 0; i < count; ++i) {
    dims.push_back(to_integer(checked(PySequence_GetItem(value.ptr(), i)), what));
  }
  return dims;
}

nb::tuple to_tuple(const Dims& dims) {
  auto items = nb::steal<nb::tuple>(checked(PyTuple_New(std::ssize(dims))).release());
  for (std::size_t i = 0; i < dims.size(); ++i) {
    PyTuple_SET_ITEM(items.ptr(), i, checked(PyLong_FromLongLong(dims[i])).release().ptr());
  }
  return items;
}

Order to_order(nb::handle value, bool allow_keep) { return read_order(value, allow_keep, nullptr); }

Order to_order(nb::handle value, bool allow_keep, const Layout& layout) {
  return read_order(value, allow_keep, &layout);
}

Casting to_casting(nb::handle value) {
  // The usual case costs one comparison, because Python interns such literals.
  static PyObject* const equiv = PyUnicode_InternFromString("equiv");
  if (value.ptr() == equiv) return Casting::Equiv;
  const std::string name = to_text(value, "casting");
  using enum Casting;
  for (const Casting casting : {Unsafe, SameKind, Safe, Equiv, No}) {
    if (name == detail::name_of(casting)) return casting;
  }
  fail<std::invalid_argument>(
      "casting must be 'no', 'equiv', 'safe', 'same_kind' or 'unsafe', not ", printed(value));
}

}  // namespace devferry::python

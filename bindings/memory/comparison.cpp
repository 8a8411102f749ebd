// Arrays compare by identity, which keeps them hashable. Where the caller probably meant to compare
// values, that is an error or a warning.

#include "bindings/common/arguments.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/memory/array_parts.hpp"

namespace devferry::python {
namespace {

void warn_about_identity() {
  const char* message =
      "== and != compare the identity of a 0-d Array, not its value; compare its .item()";
  if (PyErr_WarnEx(PyExc_UserWarning, message, 1) < 0) throw nb::python_error();
}

/// Whether `other` could be the value of an element that is a string or a record.
bool could_be_element(const PyArray& array, nb::handle other) {
  const int type = reinterpret_cast<PyArray_Descr*>(array.type.numpy.ptr())->type_num;
  return PyTypeNum_ISFLEXIBLE(type) &&
         (PyUnicode_Check(other.ptr()) || PyBytes_Check(other.ptr()) || PyTuple_Check(other.ptr()));
}

bool defines_own_equality(nb::handle array) {
  return !nb::getattr(array.type(), "__eq__").is(nb::getattr(nb::type<PyArray>(), "__eq__"));
}

nb::object compare(nb::pointer_and_handle<PyArray> self, nb::handle other) {
  const bool is_element = self.p->layout.rank() == 0;
  if (const PyArray* array = instance<PyArray>(other)) {
    if (is_element && array->layout.rank() == 0 && !self.h.is(other) &&
        !defines_own_equality(other)) {
      warn_about_identity();
      return nb::bool_(false);  // Otherwise Python would ask `other`, which would warn again.
    }
  } else if (PyNumber_Check(other.ptr()) != 0) {
    fail<TypeError>("an Array does not compare values; compare its .get() or .item()");
  } else if (is_element && could_be_element(*self.p, other)) {
    warn_about_identity();
  }
  return nb::not_implemented();
}

}  // namespace

void bind_comparison(nb::class_<PyArray>& type) {
  PublicScope(type).def("__eq__", compare, required("other"));
}

}  // namespace devferry::python

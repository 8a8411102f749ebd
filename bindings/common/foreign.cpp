#include "bindings/common/foreign.hpp"

namespace devferry::python {

nb::object find_attribute(nb::handle object, const char* name) {
  if (PyType_Check(object.ptr())) return {};
  PyObject* value = PyObject_GetAttrString(object.ptr(), name);
  if (value != nullptr || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return checked(value);
  PyErr_Clear();
  return {};
}

nb::handle find_module(const char* name) {
  return PyDict_GetItemString(PyImport_GetModuleDict(), name);
}

bool is_instance_of(nb::handle object, const char* module, const char* name) {
  const nb::handle loaded = find_module(module);
  const nb::object type = loaded ? find_attribute(loaded, name) : nb::object();
  // The module may be a mock, as in documentation builds.
  return type && PyType_Check(type.ptr()) && nb::isinstance(object, type);
}

}  // namespace devferry::python

#include "foreign.hpp"

namespace devferry::python {

nb::object find_attribute(nb::handle object, const char* name) {
  if (PyType_Check(object.ptr())) return {};
  PyObject* value = PyObject_GetAttrString(object.ptr(), name);
  if (value != nullptr || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return checked(value);
  PyErr_Clear();
  return {};
}

bool is_instance_of(nb::handle object, const char* module, const char* name) {
  const nb::handle loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  const nb::object type = loaded ? find_attribute(loaded, name) : nb::object();
  return type && nb::isinstance(object, type);
}

}  // namespace devferry::python

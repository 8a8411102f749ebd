#include "bindings/common/foreign.hpp"

#include <string>

#include "bindings/common/arguments.hpp"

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

bool is_called_from(std::string_view package) {
  PyObject* globals = PyEval_GetGlobals();
  PyObject* module = globals != nullptr ? PyDict_GetItemString(globals, "__name__") : nullptr;
  if (module == nullptr || !PyUnicode_Check(module)) return false;
  const std::string name = to_text(module, "a module's name");
  return name.starts_with(package) && name[package.size()] == '.';
}

}  // namespace devferry::python

#pragma once

// What every file of the bindings uses.

#include <nanobind/nanobind.h>

#include <memory>
#include <string>

#include "support/text.hpp"

namespace devferry::python {

namespace nb = nanobind;
using detail::concat;
using detail::fail;

/// Becomes Python's `BufferError`.
class BufferError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Takes over the new reference that a C API call returned, or throws its error.
nb::object checked(PyObject* result);

/// A reference that the core may drop on any thread, with or without the GIL.
std::shared_ptr<const void> keep_alive(nb::handle object);

/// For messages.
std::string class_name(nb::handle object);
std::string printed(nb::handle object);

/// A function of one of the package's Python modules, such as ("_dtypes", "describe").
nb::object package_function(const char* module, const char* name);

/// Calls `work` with the GIL released.
template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

void bind_placement(nb::module_& module);
void bind_buffer(nb::module_& module);
void bind_array(nb::module_& module);
void bind_functions(nb::module_& module);

}  // namespace devferry::python

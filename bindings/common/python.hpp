#pragma once

// What every file of the bindings uses.

#include <nanobind/nanobind.h>

#include <memory>
#include <string>

#include "bindings/common/gil.hpp"
#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::python {

namespace nb = nanobind;
using detail::concat;
using detail::fail;

/// Takes over the new reference that a C API call returned, or throws its error.
nb::object checked(PyObject* result);

/// For messages.
std::string class_name(nb::handle object);
std::string printed(nb::handle object);

void bind_placement(nb::module_& module);
void bind_buffer(nb::module_& module);
void bind_array(nb::module_& module);
void bind_functions(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_kernel(nb::module_& module);
void bind_cuda(nb::module_& module);

}  // namespace devferry::python

#pragma once

// Inspects other libraries' objects without importing those libraries.

#include <string_view>

#include "bindings/common/python.hpp"

namespace devferry::python {

/// The attribute, or null if `object` lacks it or is a class. Errors other than `AttributeError`
/// propagate to the caller.
nb::object find_attribute(nb::handle object, const char* name);

/// The module, or null if it has not been imported.
nb::handle find_module(const char* name);

/// Whether `object` is an instance of `module.name`. False if `module` has not been imported.
bool is_instance_of(nb::handle object, const char* module, const char* name);

/// Whether the Python code that made the present call belongs to a module inside `package`.
bool is_called_from(std::string_view package);

}  // namespace devferry::python

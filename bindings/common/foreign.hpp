#pragma once

// Looking at other libraries' objects, without importing those libraries.

#include "bindings/common/python.hpp"

namespace devferry::python {

/// Null if `object` lacks it, or is a class. Any other error of a property is the caller's to see.
nb::object find_attribute(nb::handle object, const char* name);

/// Null if nobody has imported it.
nb::handle find_module(const char* name);

/// Whether `object` is a `module.name`. False if nobody has imported `module`.
bool is_instance_of(nb::handle object, const char* module, const char* name);

}  // namespace devferry::python

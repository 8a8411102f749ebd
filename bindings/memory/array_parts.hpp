#pragma once

// The parts of Python's `Array` that have files of their own.

#include "bindings/common/objects.hpp"

namespace devferry::python {

/// `flags`, and the class of its value.
void bind_flags(nb::module_& module, nb::class_<PyArray>& type);

/// `==` and `!=`.
void bind_comparison(nb::class_<PyArray>& type);

/// The methods that read, write or copy the elements.
void bind_transfers(nb::class_<PyArray>& type);

}  // namespace devferry::python

#pragma once

#include "bindings/common/objects.hpp"

namespace devferry::python {

/// `array[key]`, for NumPy's basic indices and field names.
PyArray index_array(const PyArray& array, nb::handle key);

}  // namespace devferry::python

#pragma once

// Converts NumPy's dtypes to the core's, and back.

#include "bindings/common/python.hpp"
#include "devferry/dtype.hpp"

namespace devferry::python {

/// Throws `TypeError` if the dtype holds Python objects or has no size.
DType to_core_dtype(nb::handle dtype);

/// `to_core_dtype` through a cache, so that a call's cost does not grow with a record's fields, and
/// equal dtypes share one description.
DType cached_core_dtype(nb::handle dtype);

/// A new NumPy dtype with the same structure, which the caller may hand out: its receiver can
/// rename fields in place. A type that NumPy lacks, such as one that C++ made up, becomes raw
/// bytes. Throws `FormatError` if it is too large even for that.
nb::object to_numpy_dtype(const DType& type);

}  // namespace devferry::python

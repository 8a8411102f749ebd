#pragma once

// What the bindings need from the Python package. The package hands these over when it is imported,
// so that the bindings never import one of its modules.

#include "bindings/common/python.hpp"

namespace devferry::python {

struct Package {
  /// Has the exception and warning classes as attributes.
  nb::object errors;
  /// `(dtype) -> (name, word size, is swapped)`, for a dtype that is neither record nor subarray.
  nb::object describe_simple_dtype;
  /// The reverse: `(name) -> dtype`. Raises `TypeError` or `ValueError` for an unknown name.
  nb::object simple_dtype_named;
  /// `(array, dtype) -> bool`: whether a converting copy can stand in for NumPy's cast.
  nb::object casts_quietly;
  /// The base class of kernels and ufuncs, and the functions that turn one into bytes and back.
  nb::object kernel_type;
  nb::object write_kernel;
  nb::object read_kernel;
  /// `(object, is collective) -> (what to save, origin)`. With an origin, that is a string, an
  /// array, or a tuple of shards as `(local, (shape, offset))`. With `None`, it is any tree.
  nb::object stand_in;
};

/// Throws `std::logic_error` until the package has called `_core.connect`.
const Package& package();

void bind_package(nb::module_& module);

}  // namespace devferry::python

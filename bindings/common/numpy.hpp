#pragma once

// NumPy's C API, and helpers around it.

#include "bindings/common/python.hpp"
#include "devferry/dtype.hpp"
#include "devferry/layout.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL devferry_numpy_api
#ifndef DEVFERRY_DEFINES_NUMPY_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#undef import_array  // The name of one of our functions.

namespace devferry::python {

/// An element type as a NumPy dtype and as the core's `DType`.
struct ElementType {
  nb::object numpy;
  DType core;

  /// `dtype` is a NumPy dtype. Throws `TypeError` for objects and other types of no fixed size.
  static ElementType of(nb::handle dtype);

  /// From anything that `np.dtype` accepts. The axes of a subarray type are appended to `shape`.
  static ElementType parse(nb::handle spec, Dims* shape = nullptr);

  /// `type` must be a standard type in native byte order.
  static ElementType of(const DType& type);
};

/// The core's type if `dtype` is a number type of NumPy or ml_dtypes in native byte order, else
/// null. These are cached, so that small copies make no call into Python.
const DType* plain_number_type(nb::handle dtype);

/// A new, uninitialized NumPy array in C order.
nb::object new_ndarray(const Dims& shape, nb::handle dtype);

/// A NumPy array over `buffer`, which `base` keeps valid.
nb::object ndarray_over(void* buffer, const Layout& layout, nb::handle dtype, bool readonly,
                        nb::handle base);

/// `np.asarray(value)`.
nb::object as_ndarray(nb::handle value);

/// Throws `TypeError` for a masked array that has any masked element.
void refuse_masked_elements(nb::handle ndarray);

/// Whether `value` is a NumPy array of `type`, byte order aside.
bool is_ndarray_of(nb::handle value, const ElementType& type);

/// A NumPy array of `type` with the values that NumPy's assignment would take from `value`.
nb::object cast_for_assignment(nb::handle value, const ElementType& type);

}  // namespace devferry::python

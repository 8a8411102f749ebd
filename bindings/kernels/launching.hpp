#pragma once

// Launches kernels with Python values as arguments.

#include "bindings/common/python.hpp"
#include "devferry/kernel.hpp"

namespace devferry::python {

/// Launches the kernel and returns `None`. With `exact`, if no specialization has exactly these
/// argument types, it launches nothing and returns the signature to compile.
///
/// `stream` is the object that named the queue. If it is one of `devferry.lang`, a launch that
/// takes host arrays waits, because programs written for Numba use those arrays at once.
nb::object launch(const Kernel& kernel, const LaunchConfig& config, const nb::tuple& values,
                  bool exact, nb::handle stream = nb::none());

/// Binds the base class of `ConfiguredKernel`.
void bind_configured_kernel(nb::module_& module);

}  // namespace devferry::python

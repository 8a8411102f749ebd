#pragma once

// Launches kernels with Python values as arguments.

#include "bindings/common/python.hpp"
#include "devferry/kernel.hpp"

namespace devferry::python {

/// Launches the kernel and returns `None`. With `exact`, if no specialization has exactly these
/// argument types, it launches nothing and returns the signature to compile.
nb::object launch(const Kernel& kernel, const LaunchConfig& config, const nb::tuple& values,
                  bool exact);

/// Binds the base class of `ConfiguredKernel`.
void bind_configured_kernel(nb::module_& module);

}  // namespace devferry::python

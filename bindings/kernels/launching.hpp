#pragma once

// Launches kernels with Python values as arguments.

#include <optional>

#include "bindings/common/python.hpp"
#include "devferry/kernel.hpp"

namespace devferry::python {

/// Launches the kernel and returns `None`. With `exact`, if no specialization has exactly these
/// argument types, it launches nothing and returns the signature to compile.
nb::object launch(const Kernel& kernel, const LaunchConfig& config, const nb::tuple& values,
                  bool exact);

/// Like `to_queue`, but also accepts 0, which is how Numba names the default stream.
std::optional<Queue> to_launch_queue(nb::handle value);

bool is_masked(nb::handle value);

/// Binds the base class of `ConfiguredKernel`.
void bind_configured_kernel(nb::module_& module);

}  // namespace devferry::python

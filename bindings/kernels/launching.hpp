#pragma once

// Launches of kernels with Python's values.

#include <optional>

#include "bindings/common/python.hpp"
#include "devferry/kernel.hpp"

namespace devferry::python {

/// With `exact`, gives the signature to compile if no specialization has just these types.
nb::object launch(const Kernel& kernel, const LaunchConfig& config, const nb::tuple& values,
                  bool exact);

/// Numba spells the default stream 0.
std::optional<Queue> to_launch_queue(nb::handle value);

bool is_masked(nb::handle value);

/// The base of `ConfiguredKernel`.
void bind_configured_kernel(nb::module_& module);

}  // namespace devferry::python

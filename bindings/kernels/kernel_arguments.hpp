#pragma once

// Converts the Python values of a launch to the core's arguments.

#include <string>
#include <vector>

#include "bindings/common/python.hpp"
#include "devferry/kernel.hpp"

namespace devferry::python {

/// The numbers and arrays in a call, with tuples taken apart.
struct KernelArguments {
  explicit KernelArguments(const nb::tuple& values);

  std::vector<Kernel::Argument> leaves;
  std::string nesting;  ///< As in `detail::Signature`.
};

bool is_masked(nb::handle value);

}  // namespace devferry::python

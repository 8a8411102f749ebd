#pragma once

// The type of every compiled function and method that users call. It forwards to nanobind's
// function, and adds what a Python function has: a signature that `inspect` can read, and Python's
// own message for a call whose arguments do not fit. A call that succeeds is only forwarded.

#include <string>

#include "bindings/common/python.hpp"

namespace devferry::python {

/// Replaces the nanobind function `name` of a module or class. `parameters` is the text between the
/// parentheses of its `def`. In a class, a function that is not a method becomes a class method.
void publish(nb::handle scope, const char* name, const std::string& parameters,
             const char* docstring);

}  // namespace devferry::python

#pragma once

// Generates the code that turns a portable kernel into a host program, whose entry point is a
// `HostEntry`.

#include <string>
#include <string_view>

#include "kernel/specialization.hpp"

namespace devferry::detail {

/// The code to put before `source`. It gives each kernel there the hidden parameter `dv_self`.
std::string host_prologue(std::string_view source, const std::string& name, bool has_parameters);

/// The code to put after the source. It defines the entry point, which runs all threads of a range
/// of blocks.
std::string host_epilogue(const Specialization& specialization, bool boundscheck);

}  // namespace devferry::detail

#pragma once

// What turns a portable kernel into a host program, whose entry point is a `HostEntry`.

#include <string>
#include <string_view>

#include "kernel/signature.hpp"

namespace devferry::detail {

/// Goes before the source: gives each kernel in it the hidden parameter `dv_self`.
std::string host_prologue(std::string_view source, const std::string& name, bool has_parameters);

/// Goes after the source: defines the entry point, which runs the threads of a range of blocks.
std::string host_epilogue(std::string_view source, const std::string& name,
                          const Signature& signature, bool boundscheck);

}  // namespace devferry::detail

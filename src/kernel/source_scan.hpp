#pragma once

// Inspects kernel source text without compiling it.

#include <string>
#include <string_view>
#include <vector>

#include "kernel/signature.hpp"

namespace devferry::detail {

/// Whether `word` occurs in `source` as a whole identifier.
bool mentions(std::string_view source, std::string_view word);

inline bool has_barriers(std::string_view source) { return mentions(source, "DV_BARRIER"); }

/// Whether the kernel `name` has the parameter `DV_DYNAMIC_SHARED_PARAMETER`.
bool declares_dynamic_shared(std::string_view source, const std::string& name);

/// The names of the functions that `source` declares with `DV_KERNEL void`.
std::vector<std::string> portable_kernel_names(std::string_view source);

/// Throws `std::invalid_argument` if the parameter list of the kernel `name` clearly contradicts
/// `signature`, which a driver might not notice. A list that depends on the preprocessor is not
/// checked.
void check_parameter_list(std::string_view source, const std::string& name,
                          const Signature& signature, bool boundscheck);

}  // namespace devferry::detail

#pragma once

#include <string>
#include <string_view>

#include "runtime/dialect.hpp"

namespace devferry::detail {

/// Returns the source, in `dialect`, of each function `dv_atomic_<operation>_<type>_<space>` that
/// `source` mentions.
std::string atomic_functions(std::string_view source, const Dialect& dialect);

}  // namespace devferry::detail

#pragma once

#include <string>
#include <string_view>

#include "runtime/backend.hpp"

namespace devferry::detail {

/// Defines, in `language`, each `dv_atomic_<operation>_<type>_<space>` that `source` mentions.
std::string atomic_functions(std::string_view source, Language language);

}  // namespace devferry::detail

#pragma once

#include "runtime/dialect.hpp"

namespace devferry::detail::cpu {

/// C with GNU extensions, for the system's compiler.
extern const Dialect kDialect;

}  // namespace devferry::detail::cpu

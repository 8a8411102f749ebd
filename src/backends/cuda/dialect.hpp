#pragma once

#include "runtime/dialect.hpp"

namespace devferry::detail::cuda {

/// CUDA C++, as NVRTC takes it.
extern const Dialect kDialect;

}  // namespace devferry::detail::cuda

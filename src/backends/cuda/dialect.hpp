#pragma once

#include "runtime/dialect.hpp"

namespace devferry::detail::cuda {

/// CUDA C++, as accepted by NVRTC.
extern const Dialect kDialect;

}  // namespace devferry::detail::cuda

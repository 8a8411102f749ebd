#pragma once

#include "runtime/dialect.hpp"

namespace devferry::detail::opencl {

/// OpenCL C. The `sycl` back end compiles it too.
extern const Dialect kDialect;

}  // namespace devferry::detail::opencl

#pragma once

#include <memory>
#include <vector>

#include "runtime/backend.hpp"

namespace devferry::detail::opencl {

/// The devices of all platforms, in the loader's order.
std::vector<std::shared_ptr<Context>> discover();

/// A whole `cl_mem`, in the context that it was created in.
ImportedHandle import_buffer(void* handle);

}  // namespace devferry::detail::opencl

#pragma once

#include <memory>
#include <vector>

#include "backends/opencl/context.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::opencl {

/// The devices of all platforms, in the loader's order.
std::vector<std::shared_ptr<Context>> discover();

/// A whole `cl_mem`, in the context that it was created in.
ImportedHandle import_buffer(void* handle);

/// The same for one device of that context. Null means its first.
ImportedHandle import_buffer_on(MemId buffer, DeviceId device);

/// One device in anyone's context, after `discover`. Null means its first.
std::shared_ptr<OpenClContext> context_for(ContextId native, DeviceId device);

}  // namespace devferry::detail::opencl

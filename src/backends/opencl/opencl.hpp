#pragma once

#include <memory>
#include <vector>

#include "backends/opencl/context.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::opencl {

/// The devices of all platforms, in the loader's order.
std::vector<std::shared_ptr<Context>> discover();

/// A whole `cl_mem`, with the context that it was created in.
struct ImportedBuffer {
  std::shared_ptr<Context> context;
  AdoptedRegion memory;
  std::int64_t nbytes = 0;
};

/// For one device of the buffer's context, after `discover`. Null means its first.
ImportedBuffer import_buffer(MemId buffer, DeviceId device);

/// One device in anyone's context, after `discover`. Null means its first.
std::shared_ptr<OpenClContext> context_for(ContextId native, DeviceId device);

}  // namespace devferry::detail::opencl

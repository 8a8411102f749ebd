#pragma once

#include <memory>
#include <vector>

#include "backends/opencl/context.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::opencl {

/// The devices of all platforms, in the loader's order, except that Intel's CPU runtime comes last.
std::vector<std::shared_ptr<Context>> discover();

/// A whole `cl_mem`, with the context that it was created in.
struct ImportedBuffer {
  std::shared_ptr<Context> context;
  AdoptedRegion memory;
  std::int64_t nbytes = 0;
};

/// Imports `buffer` for one device of its context, or for the first device if `device` is null.
/// `discover` must have run.
ImportedBuffer import_buffer(MemId buffer, DeviceId device);

/// The back-end context for `device` in `native`, which any library may have created. A null
/// `device` means the first device of `native`. `discover` must have run.
std::shared_ptr<OpenClContext> context_for(ContextId native, DeviceId device);

}  // namespace devferry::detail::opencl

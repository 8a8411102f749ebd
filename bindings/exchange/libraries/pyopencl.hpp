#pragma once

// PyOpenCL's arrays, buffers and queues, which support no exchange protocol.

#include <optional>

#include "bindings/exchange/importing.hpp"
#include "devferry/queue.hpp"

namespace devferry::python {

/// Whether `object` is one of PyOpenCL's arrays, buffers or SVM allocations.
bool is_pyopencl_memory(nb::handle object);

/// `object` must satisfy `is_pyopencl_memory`.
Imported import_pyopencl(nb::handle object);

/// Returns `nullopt` if `object` is not a `pyopencl.CommandQueue`.
std::optional<Queue> import_pyopencl_queue(nb::handle object);

/// Binds the functions that `devferry.interop.pyopencl` is built on.
void bind_pyopencl(nb::module_& module);

}  // namespace devferry::python

#pragma once

// CUDA's exchange protocols: `__cuda_array_interface__`, `__cuda_stream__` and DLPack's streams.

#include <optional>

#include "devferry/queue.hpp"
#include "importing.hpp"

namespace devferry::python {

inline bool is_cuda(const Device& device) { return device.backend() == "cuda"; }

/// Nothing if `object` has no `__cuda_array_interface__`.
std::optional<Imported> import_cuda_array(nb::handle object);

/// `__cuda_array_interface__`. Raises `AttributeError` on other back ends.
nb::object export_cuda_array(const Imported& own);

/// Nothing if `object` has no `__cuda_stream__`.
std::optional<Queue> import_cuda_stream(nb::handle object);

/// The bound method `__cuda_stream__`. Raises `AttributeError` on other back ends.
nb::object export_cuda_stream(const Queue& queue);

/// Orders pending work before the consumer's use of `array`, by `__dlpack__`'s `stream` argument.
void order_cuda_export(const Array& array, nb::handle stream);

}  // namespace devferry::python

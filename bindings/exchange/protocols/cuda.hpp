#pragma once

// CUDA's exchange protocols: `__cuda_array_interface__` and `__cuda_stream__`.

#include <optional>

#include "bindings/exchange/importing.hpp"
#include "devferry/queue.hpp"
#include "runtime/dlpack_rules.hpp"

namespace devferry::python {

/// Returns `nullopt` if `object` has no `__cuda_array_interface__`.
std::optional<Imported> import_cuda_array(nb::handle object);

/// The stream on which the library of `producer` uses it, if that can be found out. `index` is that
/// of its GPU, if it has one.
std::optional<detail::NumberedStream> find_producer_stream(nb::handle producer,
                                                           std::optional<int> index);

/// Numba's managed and mapped arrays are NumPy arrays that also name a stream. If `ndarray` is such
/// an array or a view of one, orders the use of `imported`, its new import on `cpu`, with that
/// stream.
void follow_stream_of_ndarray(nb::handle ndarray, const Buffer& imported);

/// The address range that the `__cuda_array_interface__` of `object` currently describes. Empty if
/// it has no such interface.
ByteRange cuda_array_addresses(nb::handle object);

/// `__cuda_array_interface__`. Raises `AttributeError` on other back ends.
nb::object export_cuda_array(const Imported& own);

/// Returns `nullopt` if `object` has no `__cuda_stream__`.
std::optional<Queue> import_cuda_stream(nb::handle object);

/// The bound method `__cuda_stream__`. Raises `AttributeError` on other back ends.
nb::object export_cuda_stream(const Queue& queue);

}  // namespace devferry::python

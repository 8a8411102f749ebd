#pragma once

// SYCL's exchange protocols: `__sycl_usm_array_interface__`, and dpctl's queues.

#include <optional>

#include "bindings/exchange/importing.hpp"
#include "devferry/queue.hpp"
#include "runtime/backend.hpp"

namespace devferry::python {

inline constexpr const char* kSyclInterface = "__sycl_usm_array_interface__";

inline bool is_sycl(const Device& device) { return device.backend() == "sycl"; }

/// Returns `nullopt` if `object` has no `__sycl_usm_array_interface__`.
std::optional<Imported> import_sycl_array(nb::handle object);

/// `__sycl_usm_array_interface__`. Raises `AttributeError` on other back ends.
nb::object export_sycl_array(const Imported& own);

/// Returns `nullopt` if `object` is not a `dpctl.SyclQueue`.
std::optional<Queue> import_sycl_queue(nb::handle object);

/// Converts the `stream` argument of `__dlpack__`. Null unless `object` is a `dpctl.SyclQueue` and
/// `device` is a SYCL device.
std::shared_ptr<detail::Stream> import_sycl_stream(nb::handle object, const Device& device);

/// Whether `device` is a SYCL device and the calling Python code is part of dpnp. dpnp makes
/// exactly the same export requests as NumPy and dpctl, but needs different answers.
bool is_called_by_dpnp(const Device& device);

/// Waits for the queue of a dpnp array, because producers do not agree on a DLPack `stream`
/// argument for SYCL.
void wait_for_sycl_producer(nb::handle object);

}  // namespace devferry::python

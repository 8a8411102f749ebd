#pragma once

// SYCL's exchange protocols: `__sycl_usm_array_interface__`, and dpctl's queues.

#include <optional>

#include "bindings/exchange/importing.hpp"
#include "devferry/queue.hpp"
#include "runtime/backend.hpp"

namespace devferry::python {

inline constexpr const char* kSyclInterface = "__sycl_usm_array_interface__";

inline bool is_sycl(const Device& device) { return device.backend() == "sycl"; }

/// Nothing if `object` has no `__sycl_usm_array_interface__`.
std::optional<Imported> import_sycl_array(nb::handle object);

/// `__sycl_usm_array_interface__`. Raises `AttributeError` on other back ends.
nb::object export_sycl_array(const Imported& own);

/// Nothing if `object` is not a `dpctl.SyclQueue`.
std::optional<Queue> import_sycl_queue(nb::handle object);

/// A consumer's stream for DLPack. Null unless `object` is a `dpctl.SyclQueue` and `device` is
/// SYCL's.
std::shared_ptr<detail::Stream> import_sycl_stream(nb::handle object, const Device& device);

/// Whether dpnp's code is asking for an export of memory on the SYCL `device`. Its requests are the
/// very ones that NumPy and dpctl make, but it needs other answers.
bool is_called_by_dpnp(const Device& device);

/// Waits for the queue of a dpnp array. DLPack has no stream for SYCL that producers agree on.
void wait_for_sycl_producer(nb::handle object);

}  // namespace devferry::python

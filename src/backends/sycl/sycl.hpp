#pragma once

#include <memory>
#include <vector>

#include "backends/sycl/context.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::sycl {

/// The devices that have unified shared memory, in SYCL's order.
std::vector<std::shared_ptr<Context>> discover();

/// The devices of a list that dpctl returned, which this takes over.
std::vector<DeviceHandle> take_devices(DeviceListRef list);

/// A device or sub-device in anyone's context, after `discover`. Throws `std::invalid_argument` if
/// it has no unified shared memory.
std::shared_ptr<SyclContext> context_for(ContextRef native, const DeviceHandle& device);

}  // namespace devferry::detail::sycl

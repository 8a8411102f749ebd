#pragma once

#include <memory>
#include <vector>

#include "backends/sycl/context.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::sycl {

/// The devices that have unified shared memory, in SYCL's order.
std::vector<std::shared_ptr<Context>> discover();

/// Takes ownership of a device list that dpctl returned, and returns its devices.
std::vector<DeviceHandle> take_devices(DeviceListRef list);

/// The back-end context for a device or sub-device in `native`, which any library may have created.
/// `discover` must have run. Throws `std::invalid_argument` if the device has no unified shared
/// memory.
std::shared_ptr<SyclContext> context_for(ContextRef native, const DeviceHandle& device);

}  // namespace devferry::detail::sycl

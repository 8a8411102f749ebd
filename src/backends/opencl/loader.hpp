#pragma once

// SYCL and the OpenCL back end share one OpenCL loader. The loader looks for drivers only once per
// process, when either of them first lists devices.

#include <filesystem>
#include <optional>

#include "support/function_ref.hpp"

namespace devferry::detail::opencl {

/// Intel's CPU runtime, if pip has installed it. Its wheel does not register it with the loader.
std::optional<std::filesystem::path> find_wheel_runtime();

/// Calls `list_devices` such that the loader finds Intel's CPU runtime as well as the system's
/// drivers. A loader can be configured only through the environment, so `OCL_ICD_VENDORS` is set
/// during the call, unless the user has set it. Throws `DeviceError` if the loader was started
/// before a `fork`.
void start_loader(FunctionRef<void()> list_devices);

}  // namespace devferry::detail::opencl

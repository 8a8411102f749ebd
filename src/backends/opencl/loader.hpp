#pragma once

// SYCL and the OpenCL back end share one OpenCL loader, which finds its drivers once for the
// process, when either first lists devices.

#include <filesystem>
#include <optional>

#include "support/function_ref.hpp"

namespace devferry::detail::opencl {

/// Intel's CPU runtime, if pip has installed it. Its wheel does not register it with the loader.
std::optional<std::filesystem::path> find_wheel_runtime();

/// Calls `list_devices` so that the loader finds that runtime beside the system's drivers. The
/// environment is a loader's only input, so `OCL_ICD_VENDORS` is set for the length of the call,
/// unless the user has set it. Throws `DeviceError` if the loader was started before a `fork`.
void start_loader(FunctionRef<void()> list_devices);

}  // namespace devferry::detail::opencl

#pragma once

// dpctl builds OpenCL C, but returns neither a binary nor a build log. So a "binary" in this back
// end is just the source with its options, and it is compiled when it is loaded.

#include <memory>
#include <span>
#include <string>

#include "backends/sycl/api.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::sycl {

std::string pack_source(const std::string& source, std::span<const std::string> options);

/// Builds the result of `pack_source`. Throws `CompileError` on failure. If the OpenCL back end has
/// a device called `device_name`, the error includes the build log from that device.
std::shared_ptr<Program> build_program(ContextRef context, DeviceRef device,
                                       const std::string& device_name, const std::string& packed);

/// Submits a launch of `function`, which must come from `build_program`. Returns null if SYCL
/// rejects the launch.
EventRef submit_kernel(QueueRef queue, Function& function, const Launch& launch);

}  // namespace devferry::detail::sycl

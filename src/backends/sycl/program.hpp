#pragma once

// dpctl builds OpenCL C, but returns neither a binary nor a build log. So what stands for a binary
// here is the source with its options, and loading it is what compiles.

#include <memory>
#include <span>
#include <string>

#include "backends/sycl/api.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::sycl {

std::string pack_source(const std::string& source, std::span<const std::string> options);

/// Builds what `pack_source` returned. Throws `CompileError`, with the build log if the OpenCL back
/// end has a device called `device_name` to get one from.
std::shared_ptr<Program> build_program(ContextRef context, DeviceRef device,
                                       const std::string& device_name, const std::string& packed);

/// `function` is from `build_program`. Null if SYCL refuses the launch.
EventRef submit_kernel(QueueRef queue, Function& function, const Launch& launch);

}  // namespace devferry::detail::sycl

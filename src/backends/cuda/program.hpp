#pragma once

#include <memory>
#include <span>

#include "backends/cuda/binary.hpp"
#include "backends/cuda/gpu.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

/// Loads the cubin, or the PTX if the driver rejects the cubin. Throws `CompileError` if the driver
/// rejects both.
std::shared_ptr<Program> load(Gpu& gpu, const Binary& binary);

/// The driver's handle for launching `function`, which must come from one of this back end's
/// programs. Throws `CompileError` if `arguments` do not match the kernel's parameters, because the
/// driver would otherwise read whatever lies next to them in memory.
CUfunc_st* handle_for(const Function& function, std::span<const Argument> arguments);

}  // namespace devferry::detail::cuda

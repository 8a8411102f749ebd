#pragma once

#include <memory>
#include <span>

#include "backends/cuda/binary.hpp"
#include "backends/cuda/gpu.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

/// Loads the cubin, or the PTX if the driver refuses that. Throws `CompileError` if it refuses
/// both.
std::shared_ptr<Program> load(Gpu& gpu, const Binary& binary);

/// What to launch. `function` must come from one of this back end's programs. Throws `CompileError`
/// if `arguments` do not fit its parameters: the driver would read whatever lies beside them.
CUfunc_st* handle_for(const Function& function, std::span<const Argument> arguments);

}  // namespace devferry::detail::cuda

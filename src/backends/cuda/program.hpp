#pragma once

#include <memory>

#include "backends/cuda/binary.hpp"
#include "backends/cuda/gpu.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

/// Loads the cubin, or the PTX if the driver refuses that. Throws `CompileError` if it refuses
/// both.
std::shared_ptr<Program> load(Gpu& gpu, const Binary& binary);

/// `function` must come from one of this back end's programs.
CUfunc_st* handle_of(const Function& function);

}  // namespace devferry::detail::cuda

#pragma once

#include <memory>

#include "backends/cuda/gpu.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

/// Null if the driver cannot export the GPU's memory as descriptors.
std::unique_ptr<ExportableMemory> make_exportable_memory(Gpu& gpu);

}  // namespace devferry::detail::cuda

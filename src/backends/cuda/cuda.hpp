#pragma once

#include <memory>
#include <vector>

#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

/// NVIDIA GPUs, through the driver API and NVRTC. See `Backend::discover`.
std::vector<std::shared_ptr<Context>> discover();

}  // namespace devferry::detail::cuda

#pragma once

#include "devferry/kernel.hpp"
#include "kernel/kernel_state.hpp"

namespace devferry::detail {

/// Throws `std::invalid_argument` for sizes that no device takes.
void check_sizes(const LaunchConfig& config);

/// `Kernel::launch`, with a specialization that `arguments` fit.
void launch(KernelState& kernel, Specialization& specialization, const LaunchConfig& config,
            Arguments arguments);

}  // namespace devferry::detail

#pragma once

#include "devferry/kernel.hpp"
#include "kernel/kernel_state.hpp"

namespace devferry::detail {

/// Throws `std::invalid_argument` for sizes that no device takes.
void check_sizes(const LaunchConfig& config);

/// Enough threads to hide a GPU's latency, and few enough for nearly any kernel to fit.
inline constexpr std::int64_t kUsualBlockSize = 256;

/// The grid and block of a checked `config`. `block_size` applies if it gives only a thread count.
Launch sizes_of(const LaunchConfig& config, std::int64_t block_size = kUsualBlockSize);

/// `Kernel::launch`, with a specialization that `arguments` fit.
void launch(KernelState& kernel, Specialization& specialization, const LaunchConfig& config,
            Arguments arguments);

}  // namespace devferry::detail

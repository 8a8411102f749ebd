#pragma once

#include "devferry/kernel.hpp"
#include "kernel/kernel_state.hpp"

namespace devferry::detail {

/// Throws `std::invalid_argument` for a size that is invalid on any device.
void check_sizes(const LaunchConfig& config);

/// The default block size. It is large enough to hide a GPU's latency, and small enough for nearly
/// any kernel.
inline constexpr std::int64_t kDefaultBlockSize = 256;

/// The grid and block sizes for `config`, which must have passed `check_sizes`. `block_size` is
/// used if `config` gives only a thread count.
Launch sizes_of(const LaunchConfig& config, std::int64_t block_size = kDefaultBlockSize);

/// Implements `Kernel::launch`. `arguments` must fit `specialization`.
void launch(KernelState& kernel, Specialization& specialization, const LaunchConfig& config,
            Arguments arguments);

}  // namespace devferry::detail

#pragma once

#include "driver.hpp"
#include "kernel_abi.hpp"

namespace cuda_double {

struct Grid {
  const KernelEntry* kernel = nullptr;
  ThreadState* state = nullptr;
  Index3 blocks = {};
  Index3 threads = {};  ///< The shape of one block.
  void* const* arguments = nullptr;
};

/// Runs every thread of a launch on the calling thread. Each thread runs alone until it ends or
/// reaches a barrier, and odd-numbered blocks run their threads in reverse order, so a missing
/// barrier gives wrong results. A bad access leaves the context with a sticky fault.
void run_grid(Context& context, const Grid& grid);

}  // namespace cuda_double

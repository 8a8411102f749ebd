#pragma once

#include "driver.hpp"
#include "kernel_abi.hpp"

namespace cuda_double {

struct Grid {
  const KernelEntry* kernel = nullptr;
  ThreadState* state = nullptr;
  Index3 blocks = {};
  Index3 threads = {};  ///< Of one block.
  void* const* arguments = nullptr;
};

/// Runs every thread of a launch on the calling thread. Each runs alone until it ends or reaches a
/// barrier, and odd blocks run theirs backwards, so a missing barrier gives wrong results. A bad
/// access leaves the context with a sticky fault.
void run_grid(Context& context, const Grid& grid);

}  // namespace cuda_double

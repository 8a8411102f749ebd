#pragma once

// How the driver double runs a module that the NVRTC double has compiled for the host. This text
// also starts every such module, so it includes nothing.

namespace cuda_double {

/// The size of `cuda_double_dynamic_shared`, which a module exports.
constexpr unsigned int kDynamicSharedBytes = 48 * 1024;

struct Index3 {
  unsigned int x, y, z;
};

/// The thread that is running. A module exports one, as `cuda_double_thread`.
struct ThreadState {
  Index3 thread_index, block_index, block_shape, grid_shape;
  void (*barrier)(int site);
};

struct Parameter {
  unsigned int size;  ///< 0 ends a list.
  bool is_pointer;
};

/// A module exports an array of these, as `cuda_double_kernels`, which ends with a null name.
struct KernelEntry {
  const char* name;
  void (*run)(void* const* arguments);
  const Parameter* parameters;
  int launch_bound;  ///< 0 without `__launch_bounds__`.
};

}  // namespace cuda_double

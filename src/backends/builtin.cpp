#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda.hpp"
#include "backends/opencl/opencl.hpp"
#include "backends/sycl/sycl.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

std::vector<Backend> builtin_backends() {
  return {
      {"cpu", cpu::discover},
      {"cuda", cuda::discover},
      {"opencl", opencl::discover, opencl::import_buffer},
      {"sycl", sycl::discover},
  };
}

}  // namespace devferry::detail

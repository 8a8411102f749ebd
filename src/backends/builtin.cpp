#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda.hpp"
#include "backends/opencl/opencl.hpp"
#include "backends/sycl/sycl.hpp"
#include "runtime/backend.hpp"
#include "runtime/dlpack_rules.hpp"

namespace devferry::detail {

std::vector<Backend> builtin_backends() {
  return {
      {"cpu", cpu::discover, {dlpack::kCpu}},
      {"cuda", cuda::discover, {dlpack::kCuda, dlpack::kCudaHost, dlpack::kCudaManaged}},
      {"opencl", opencl::discover, {dlpack::kOpenCl}},
      {"sycl", sycl::discover, {dlpack::kOneApi}},
  };
}

}  // namespace devferry::detail

#include "backends/cpu/cpu.hpp"
#include "backends/cpu/dialect.hpp"
#include "backends/cuda/cuda.hpp"
#include "backends/cuda/dialect.hpp"
#include "backends/opencl/dialect.hpp"
#include "backends/opencl/opencl.hpp"
#include "backends/sycl/sycl.hpp"
#include "runtime/backend.hpp"
#include "runtime/dlpack_rules.hpp"

namespace devferry::detail {

std::vector<Backend> builtin_backends() {
  using namespace dlpack;
  return {
      {"cpu", cpu::discover, {kCpu}, &cpu::kDialect},
      {"cuda", cuda::discover, {kCuda, kCudaHost, kCudaManaged}, &cuda::kDialect},
      {"opencl", opencl::discover, {kOpenCl}, &opencl::kDialect},
      {"sycl", sycl::discover, {kOneApi}, &opencl::kDialect},
  };
}

}  // namespace devferry::detail

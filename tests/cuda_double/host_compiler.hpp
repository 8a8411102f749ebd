#pragma once

#include <string>
#include <vector>

namespace cuda_double {

struct HostModule {
  std::string shared_object = {};  ///< Empty if the source was refused.
  std::vector<std::string> kernels = {};
  std::string log = {};
};

/// Compiles CUDA C++ to a shared object that follows kernel_abi.hpp. Results are cached on disk.
HostModule compile_for_host(const std::string& source,
                            const std::vector<std::string>& preprocessor_options);

}  // namespace cuda_double

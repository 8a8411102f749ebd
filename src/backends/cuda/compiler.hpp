#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/api.hpp"
#include "backends/cuda/binary.hpp"

namespace devferry::detail::cuda {

/// NVRTC, set up for one architecture.
class Compiler {
 public:
  /// Finds the newest NVRTC that suits the driver and `architecture`. It searches the driver's
  /// folder, then NVIDIA's wheels under `package_roots`, then the dynamic loader's path, then the
  /// CUDA toolkit.
  static std::optional<Compiler> find(int architecture);

  /// Throws `CompileError` with the log.
  Binary compile(const std::string& source, std::span<const std::string> options) const;

 private:
  Compiler(const NvrtcApi& api, std::string target) : api_(api), target_(std::move(target)) {}

  static std::optional<Compiler> open(const std::filesystem::path& path, int architecture);

  NvrtcApi api_;
  std::string target_;
};

}  // namespace devferry::detail::cuda

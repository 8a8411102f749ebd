#include "backends/cuda/compiler.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

#include "backends/cuda/driver.hpp"
#include "devferry/error.hpp"
#include "support/package_roots.hpp"
#include "support/shared_library.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

namespace fs = std::filesystem;

struct Release {
  int major;
  const char* wheel_folder;
};
constexpr Release kReleases[] = {{13, "nvidia/cu13/lib"}, {12, "nvidia/cuda_nvrtc/lib"}};

std::vector<fs::path> candidates(const Release& release) {
  const std::string name = concat("libnvrtc.so.", release.major);
  std::vector<fs::path> paths = {driver().folder / name};
  for (const std::string& root : package_roots()) {
    paths.push_back(fs::path(root) / release.wheel_folder / name);
  }
  paths.emplace_back(name);
  const char* toolkit = std::getenv("CUDA_HOME");
  paths.push_back(fs::path(toolkit != nullptr ? toolkit : "/usr/local/cuda") / "lib64" / name);
  return paths;
}

/// Loads NVRTC's builtins library from `folder`. NVRTC opens that library by name when it first
/// compiles, and would not find it outside the dynamic loader's search path.
void preload_builtins(const NvrtcApi& api, const fs::path& folder) {
  int major = 0;
  int minor = 0;
  if (folder.empty() || api.nvrtcVersion(&major, &minor) != kNvrtcSuccess) return;
  dlopen((folder / concat("libnvrtc-builtins.so.", major, '.', minor)).c_str(), RTLD_NOW);
}

/// The newest architecture that NVRTC supports, up to `architecture`. 0 if there is none.
int closest_architecture(const NvrtcApi& api, int architecture) {
  int count = 0;
  if (api.nvrtcGetNumSupportedArchs(&count) != kNvrtcSuccess) return 0;
  std::vector<int> supported(count);
  api.nvrtcGetSupportedArchs(supported.data());
  int closest = 0;
  for (const int each : supported) {
    if (each <= architecture) closest = std::max(closest, each);
  }
  return closest;
}

std::string without_terminator(std::string text) {
  while (!text.empty() && text.back() == '\0') text.pop_back();
  return text;
}

}  // namespace

std::optional<Compiler> Compiler::find(int architecture) {
  for (const Release& release : kReleases) {
    // A driver cannot load code from an NVRTC of a later major release.
    if (release.major > driver().version / 1000) continue;
    for (const fs::path& path : candidates(release)) {
      if (auto compiler = open(path, architecture)) return compiler;
    }
  }
  return std::nullopt;
}

std::optional<Compiler> Compiler::open(const fs::path& path, int architecture) {
  NvrtcApi api;
  try {
    const SharedLibrary library({path}, "");
    DEVFERRY_NVRTC_FUNCTIONS(DEVFERRY_BIND_FUNCTION)
  } catch (const DeviceError&) {
    return std::nullopt;
  }
  const int closest = closest_architecture(api, architecture);
  if (closest == 0) return std::nullopt;
  preload_builtins(api, path.parent_path());
  // A cubin runs only on GPUs of its own major architecture. For a newer GPU, produce PTX for the
  // driver to compile.
  return Compiler(api, concat(closest / 10 == architecture / 10 ? "sm_" : "compute_", closest));
}

Binary Compiler::compile(const std::string& source, std::span<const std::string> options) const {
  const auto check = [&](int result) {
    if (result != kNvrtcSuccess) fail<CompileError>("NVRTC: ", api_.nvrtcGetErrorString(result));
  };
  _nvrtcProgram* program = nullptr;
  check(api_.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr));
  const auto destroy = [&](_nvrtcProgram* finished) { api_.nvrtcDestroyProgram(&finished); };
  const std::unique_ptr<_nvrtcProgram, decltype(destroy)> guard(program, destroy);
  const auto fetch = [&](auto get_size, auto get_bytes) {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    if (size > 0) check(get_bytes(program, bytes.data()));
    return bytes;
  };

  const std::string target = "--gpu-architecture=" + target_;
  std::vector<const char*> arguments;
  bool has_target = false;
  for (const std::string& option : options) {
    arguments.push_back(option.c_str());
    has_target |= option.starts_with("--gpu-architecture") || option.starts_with("-arch");
  }
  if (!has_target) arguments.push_back(target.c_str());

  const int result =
      api_.nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());
  if (result != kNvrtcSuccess) {
    fail<CompileError>(
        "NVRTC cannot compile for ", target_, " (", api_.nvrtcGetErrorString(result), "):\n",
        without_terminator(fetch(api_.nvrtcGetProgramLogSize, api_.nvrtcGetProgramLog)));
  }
  return {fetch(api_.nvrtcGetCUBINSize, api_.nvrtcGetCUBIN),
          without_terminator(fetch(api_.nvrtcGetPTXSize, api_.nvrtcGetPTX))};
}

}  // namespace devferry::detail::cuda

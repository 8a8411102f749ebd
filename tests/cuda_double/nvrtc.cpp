// The NVRTC double. Its output loads only into the driver double.

#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <fstream>
#include <span>
#include <string_view>

#include "host_compiler.hpp"
#include "image.hpp"

struct _nvrtcProgram {  // NOLINT: the header's name for what a handle points to.
  std::string source;
  std::string log = {};
  std::string ptx = {};
  std::string cubin = {};
};

namespace {

/// Options that change nothing on the host. Any other is refused, as NVRTC refuses unknown ones.
constexpr std::array<std::string_view, 14> kHarmlessOptions = {
    "--std=c++",
    "-std=c++",
    "--fmad=",
    "-fmad=",
    "--ftz=",
    "--prec-div=",
    "--prec-sqrt=",
    "--use_fast_math",
    "-use_fast_math",
    "-lineinfo",
    "--maxrregcount=",
    "-default-device",
    "--device-as-default-execution-space",
    "--diag-suppress="};

/// `CUDA_DOUBLE_NEWEST_TARGET` makes the compiler older than a device.
std::vector<int> supported_architectures() {
  const char* newest = std::getenv("CUDA_DOUBLE_NEWEST_TARGET");
  std::vector<int> all = {75, 80, 86, 89, 90};
  if (newest != nullptr) std::erase_if(all, [&](int each) { return each > std::stoi(newest); });
  return all;
}

/// Saves `source`, so that one test can give the real NVRTC the sources that other tests have run.
/// The file's first line holds the options.
void keep_source(const std::string& source, std::span<const char* const> options) {
  const char* folder = std::getenv("CUDA_DOUBLE_KEEP_SOURCES");
  if (folder == nullptr) return;
  std::string text = "//";
  for (const char* option : options) text.append(" ").append(option);
  text.append("\n").append(source);
  std::ofstream(std::filesystem::path(folder) / std::to_string(std::hash<std::string>()(text)))
      << text;
}

nvrtcResult compile(_nvrtcProgram& program, std::span<const char* const> options) {
  std::string target = "compute_75";
  std::vector<std::string> macros = {"-D__CUDACC__", "-D__CUDACC_RTC__"};
  for (const std::string_view option : options) {
    const auto begins = [&](std::string_view prefix) { return option.starts_with(prefix); };
    if (begins("--gpu-architecture=") || begins("-arch=")) {
      target = option.substr(option.find('=') + 1);
    } else if (begins("-D") || begins("-U") || begins("-I")) {
      macros.emplace_back(option);
    } else if (std::ranges::none_of(kHarmlessOptions, begins) && option != "-w") {
      program.log = "nvrtc: error: unrecognized option " + std::string(option);
      return NVRTC_ERROR_INVALID_OPTION;
    }
  }
  const int architecture = std::stoi(target.substr(target.find('_') + 1));
  if (std::ranges::count(supported_architectures(), architecture) == 0) {
    program.log = "nvrtc: error: invalid value for --gpu-architecture (-arch)";
    return NVRTC_ERROR_INVALID_OPTION;
  }
  macros.push_back("-D__CUDA_ARCH__=" + std::to_string(architecture * 10));

  const auto module = cuda_double::compile_for_host(program.source, macros);
  program.log = module.log;
  if (module.shared_object.empty()) return NVRTC_ERROR_COMPILATION;
  keep_source(program.source, options);
  program.ptx = cuda_double::Image{true, architecture, module.shared_object}.encode(module.kernels);
  if (target.starts_with("sm_")) {
    program.cubin = cuda_double::Image{false, architecture, module.shared_object}.encode({});
  }
  return NVRTC_SUCCESS;
}

/// Reported sizes include the null terminator. Only a missing cubin has size 0.
nvrtcResult size_of(const std::string& text, size_t* size) {
  *size = text.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult copy_out(const std::string& text, char* output) {
  std::copy_n(text.c_str(), text.size() + 1, output);
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  switch (result) {
    case NVRTC_ERROR_INVALID_OPTION:
      return "NVRTC_ERROR_INVALID_OPTION";
    case NVRTC_ERROR_COMPILATION:
      return "NVRTC_ERROR_COMPILATION";
    default:
      return "NVRTC_ERROR_INTERNAL_ERROR";
  }
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = static_cast<int>(supported_architectures().size());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  std::ranges::copy(supported_architectures(), architectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int header_count, const char* const* /*headers*/,
                               const char* const* /*header_names*/) {
  if (source == nullptr || header_count != 0) return NVRTC_ERROR_INVALID_INPUT;
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  *program = nullptr;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  try {
    return compile(*program, {options, static_cast<std::size_t>(count)});
  } catch (const std::exception& error) {
    program->log = std::string("error: the double could not compile this: ") + error.what();
    return NVRTC_ERROR_COMPILATION;
  }
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return size_of(program->log, size);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  return copy_out(program->log, log);
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  return size_of(program->ptx, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) { return copy_out(program->ptx, ptx); }

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = 0;
  return program->cubin.empty() ? NVRTC_SUCCESS : size_of(program->cubin, size);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  return program->cubin.empty() ? NVRTC_SUCCESS : copy_out(program->cubin, cubin);
}

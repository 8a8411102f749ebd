#include "backends/cuda/program.hpp"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

using Module = std::shared_ptr<CUmod_st>;
using Sizes = std::vector<std::int64_t>;

struct CudaFunction final : Function {
  Module module;
  CUfunc_st* handle = nullptr;
  std::string name;
  int max_threads = 0;
  std::optional<Sizes> parameter_sizes;

  std::int64_t max_block_size() const override { return max_threads; }
};

std::vector<std::string> entry_points(std::string_view ptx) {
  constexpr std::string_view kDirective = ".entry ";
  std::vector<std::string> names;
  for (std::size_t at = 0; (at = ptx.find(kDirective, at)) != std::string_view::npos;) {
    at += kDirective.size();
    names.emplace_back(ptx.substr(at, ptx.find_first_of("( \n", at) - at));
  }
  return names;
}

/// The size of each kernel parameter, or `nullopt` if the driver cannot report them.
std::optional<Sizes> query_parameter_sizes(CUfunc_st* function) {
  if (driver().cuFuncGetParamInfo == nullptr) return std::nullopt;
  for (Sizes sizes;;) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const int result = driver().cuFuncGetParamInfo(function, sizes.size(), &offset, &size);
    if (result == kInvalidValue) return sizes;  // The index is past the last parameter.
    if (result != kSuccess) return std::nullopt;
    sizes.push_back(static_cast<std::int64_t>(size));
  }
}

std::int64_t size_of(const Argument& argument) {
  return static_cast<std::int64_t>(argument.memory ? sizeof(Address) : argument.value.size());
}

class CudaProgram final : public Program {
 public:
  CudaProgram(Gpu& gpu, Module module, std::vector<std::string> symbols)
      : gpu_(gpu), module_(std::move(module)), symbols_(std::move(symbols)) {}

  std::shared_ptr<Function> function(const std::string& name) override {
    auto function = std::make_shared<CudaFunction>();
    function->module = module_;
    const Gpu::BesideCapture current(gpu_);
    const int result =
        driver().cuModuleGetFunction(&function->handle, module_.get(), symbol_of(name).c_str());
    if (result == kNotFound) {
      fail<CompileError>("the CUDA source has no __global__ function named '", name,
                         "', or has several");
    }
    gpu_.check(result, "loading a kernel");
    gpu_.check(
        driver().cuFuncGetAttribute(&function->max_threads, kFunctionMaxThreads, function->handle),
        "querying a kernel");
    function->name = name;
    function->parameter_sizes = query_parameter_sizes(function->handle);
    return function;
  }

 private:
  /// A kernel without `extern "C"` is found by the start of its mangled name.
  std::string symbol_of(const std::string& name) const {
    const std::string prefix = concat("_Z", name.size(), name);
    std::vector<std::string> matches;
    for (const std::string& symbol : symbols_) {
      if (symbol == name) return name;
      if (symbol.starts_with(prefix)) matches.push_back(symbol);
    }
    return matches.size() == 1 ? matches.front() : name;
  }

  Gpu& gpu_;
  Module module_;
  std::vector<std::string> symbols_;
};

}  // namespace

std::shared_ptr<Program> load(Gpu& gpu, const Binary& binary) {
  const Gpu::BesideCapture current(gpu);
  CUmod_st* handle = nullptr;
  std::string reasons;
  for (const std::string* image : {&binary.cubin, &binary.ptx}) {
    if (image->empty()) continue;
    const int result = driver().cuModuleLoadData(&handle, image->c_str());
    if (result == kSuccess) {
      Module module(handle,
                    [&gpu](CUmod_st* loaded) { gpu.release(&DriverApi::cuModuleUnload, loaded); });
      return std::make_shared<CudaProgram>(gpu, std::move(module), entry_points(binary.ptx));
    }
    if (result == kOutOfMemory || is_sticky(result)) gpu.check(result, "loading a program");
    reasons += concat(image == &binary.ptx ? "; PTX: " : "; cubin: ", driver().describe(result));
  }
  fail<CompileError>(gpu.spec(), " (sm_", gpu.architecture(), ") cannot load a program", reasons,
                     "; update the NVIDIA driver, or use an NVRTC that is no newer than it");
}

CUfunc_st* handle_for(const Function& function, std::span<const Argument> arguments) {
  const auto& kernel = static_cast<const CudaFunction&>(function);
  const std::optional<Sizes>& declared = kernel.parameter_sizes;
  if (!declared || std::ranges::equal(*declared, arguments, {}, {}, size_of)) return kernel.handle;
  Sizes given(arguments.size());
  std::ranges::transform(arguments, given.begin(), size_of);
  fail<CompileError>("the parameters of kernel '", kernel.name, "' have ", std::span(*declared),
                     " bytes in its source, but ", std::span(std::as_const(given)),
                     " by its signature; make the two agree");
}

}  // namespace devferry::detail::cuda

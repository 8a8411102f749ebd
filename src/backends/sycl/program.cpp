#include "backends/sycl/program.hpp"

#include <array>
#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail::sycl {
namespace {

using BundleHandle = std::shared_ptr<DPCTLOpaqueSyclKernelBundle>;
using KernelHandle = std::shared_ptr<DPCTLOpaqueSyclKernel>;

class SyclFunction final : public Function {
 public:
  SyclFunction(BundleHandle bundle, KernelHandle kernel)
      : bundle_(std::move(bundle)),
        kernel_(std::move(kernel)),
        max_block_size_(
            static_cast<std::int64_t>(api().DPCTLKernel_GetWorkGroupSize(kernel_.get()))) {}

  KernelRef kernel() const { return kernel_.get(); }
  std::int64_t max_block_size() const override { return max_block_size_; }

 private:
  BundleHandle bundle_;
  KernelHandle kernel_;
  std::int64_t max_block_size_;
};

class SyclProgram final : public Program {
 public:
  explicit SyclProgram(BundleHandle bundle) : bundle_(std::move(bundle)) {}

  std::shared_ptr<Function> function(const std::string& name) override {
    KernelHandle kernel = own(api().DPCTLKernelBundle_GetKernel(bundle_.get(), name.c_str()),
                              api().DPCTLKernel_Delete);
    if (!kernel) fail<CompileError>("the program has no kernel '", name, "'");
    return std::make_shared<SyclFunction>(bundle_, std::move(kernel));
  }

 private:
  BundleHandle bundle_;
};

[[noreturn]] void report_build_failure(const std::string& device_name, const std::string& source,
                                       const std::string& options) {
  for (const Device& candidate : devices()) {
    if (candidate.backend() == "opencl" && candidate.name() == device_name) {
      candidate.state().context().compile(source, std::span(&options, 1));
      break;
    }
  }
  fail<CompileError>("SYCL could not build the program; set DPCTL_VERBOSITY=error to see why");
}

}  // namespace

std::string pack_source(const std::string& source, std::span<const std::string> options) {
  std::string packed;
  for (const std::string& option : options) packed += option + ' ';
  return packed + '\0' + source;
}

std::shared_ptr<Program> build_program(ContextRef context, DeviceRef device,
                                       const std::string& device_name, const std::string& packed) {
  const std::size_t boundary = packed.find('\0');
  const std::string options = packed.substr(0, boundary);
  const std::string source = packed.substr(boundary + 1);
  // dpctl cannot query whether the device rounds float32 division correctly, so try building with
  // that option and then without it.
  for (const char* rounding : {"-cl-fp32-correctly-rounded-divide-sqrt ", ""}) {
    BundleHandle bundle = own(api().DPCTLKernelBundle_CreateFromOCLSource(
                                  context, device, source.c_str(), (rounding + options).c_str()),
                              api().DPCTLKernelBundle_Delete);
    if (bundle) return std::make_shared<SyclProgram>(std::move(bundle));
  }
  report_build_failure(device_name, source, options);
}

EventRef submit_kernel(QueueRef queue, Function& function, const Launch& launch) {
  std::vector<std::shared_ptr<DPCTLOpaqueSyclRawKernelArg>> copies;
  std::vector<void*> values;
  std::vector<Enum> types;
  LocalAccessor shared{};
  for (const Argument& argument : launch.arguments) {
    if (argument.shared_bytes > 0) {
      shared = {1, kUint64Type, static_cast<Size>(ceil_div(argument.shared_bytes, 8)), 1, 1};
      types.push_back(kLocalArgument);
      values.push_back(&shared);
      continue;
    }
    types.push_back(argument.memory ? kPointerArgument : kRawArgument);
    if (argument.memory) {
      values.push_back(argument.memory->address);
      continue;
    }
    auto* bytes = const_cast<std::byte*>(argument.value.data());
    copies.push_back(own(api().DPCTLRawKernelArg_Create(bytes, argument.value.size()),
                         api().DPCTLRawKernelArg_Delete, "passing a kernel argument"));
    values.push_back(copies.back().get());
  }
  // SYCL's last dimension is OpenCL's first.
  std::array<Size, 3> global{};
  std::array<Size, 3> local{};
  for (std::size_t i = 0; i < global.size(); ++i) {
    local[2 - i] = static_cast<Size>(launch.block[i]);
    global[2 - i] = static_cast<Size>(launch.grid[i] * launch.block[i]);
  }
  return api().DPCTLQueue_SubmitNDRange(static_cast<SyclFunction&>(function).kernel(), queue,
                                        values.data(), types.data(), values.size(), global.data(),
                                        local.data(), global.size(), nullptr, 0);
}

}  // namespace devferry::detail::sycl

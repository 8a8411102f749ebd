#include "backends/opencl/program.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/opencl/query.hpp"
#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail::opencl {
namespace {

class OpenClProgram final : public Program {
 public:
  OpenClProgram(std::shared_ptr<_cl_program> program, DeviceId device)
      : program_(std::move(program)), device_(device) {}

  std::shared_ptr<Function> function(const std::string& name) override {
    Status status = kSuccess;
    auto kernel =
        own(api().clCreateKernel(program_.get(), name.c_str(), &status), api().clReleaseKernel);
    if (status != kSuccess) {
      fail<CompileError>("the program has no kernel '", name, "' (OpenCL error ", status, ")");
    }
    return std::make_shared<OpenClFunction>(std::move(kernel), device_);
  }

 private:
  std::shared_ptr<_cl_program> program_;
  DeviceId device_;
};

void build(ProgramId program, DeviceId device, const std::string& options) {
  const Status status =
      api().clBuildProgram(program, 1, &device, options.c_str(), nullptr, nullptr);
  if (status == kSuccess) return;
  fail<CompileError>("clBuildProgram failed with OpenCL error ", status, ":\n",
                     query_text(api().clGetProgramBuildInfo, program, device, kProgramBuildLog));
}

}  // namespace

OpenClFunction::OpenClFunction(std::shared_ptr<_cl_kernel> kernel, DeviceId device)
    : kernel_(std::move(kernel)),
      max_block_size_(static_cast<std::int64_t>(query<Size>(
          api().clGetKernelWorkGroupInfo, kernel_.get(), device, kKernelWorkGroupSize))) {}

void OpenClFunction::with_arguments(std::span<const Argument> arguments,
                                    FunctionRef<void(KernelId)> enqueue) {
  const std::scoped_lock lock(mutex_);
  values_.resize(arguments.size());
  for (Uint index = 0; index < arguments.size(); ++index) {
    const Argument& argument = arguments[index];
    if (argument.shared_bytes > 0) {
      check(api().clSetKernelArg(kernel_.get(), index, argument.shared_bytes, nullptr),
            "clSetKernelArg");
      continue;
    }
    std::vector<std::byte>& known = values_[index];
    // Memory arguments are always set, because a new memory object may reuse the handle of a
    // released one.
    if (!argument.memory && !known.empty() && std::ranges::equal(known, argument.value)) continue;
    known.clear();
    const std::span<const std::byte> bytes =
        argument.memory ? std::as_bytes(std::span(&argument.memory->handle, 1)) : argument.value;
    check(api().clSetKernelArg(kernel_.get(), index, bytes.size(), bytes.data()), "clSetKernelArg");
    if (!argument.memory) known.assign(bytes.begin(), bytes.end());
  }
  enqueue(kernel_.get());
}

std::string compile_program(ContextId context, DeviceId device, const std::string& source,
                            std::span<const std::string> options) {
  const char* text = source.c_str();
  Status status = kSuccess;
  const auto program = own(api().clCreateProgramWithSource(context, 1, &text, nullptr, &status),
                           api().clReleaseProgram);
  check(status, "clCreateProgramWithSource");
  // By default, OpenCL allows errors of several ULPs in float32 division and square roots.
  const auto float_support = query<Flags>(api().clGetDeviceInfo, device, kDeviceSingleFpConfig);
  const bool can_round = (float_support & kFpCorrectlyRoundedDivideSqrt) != 0;
  std::string joined = can_round ? "-cl-fp32-correctly-rounded-divide-sqrt " : "";
  for (const std::string& option : options) joined += option + ' ';
  build(program.get(), device, joined);

  // The driver returns the binaries for all devices of the context at once. Some drivers do not
  // skip null entries, so every device gets a buffer.
  const auto devices = query_list<DeviceId>(api().clGetProgramInfo, program.get(), kProgramDevices);
  const auto sizes = query_list<Size>(api().clGetProgramInfo, program.get(), kProgramBinarySizes);
  std::vector<std::string> binaries;
  binaries.reserve(sizes.size());
  std::vector<char*> targets;
  targets.reserve(sizes.size());
  for (const Size size : sizes) targets.push_back(binaries.emplace_back(size, '\0').data());
  check(api().clGetProgramInfo(program.get(), kProgramBinaries, targets.size() * sizeof(char*),
                               static_cast<void*>(targets.data()), nullptr),
        "clGetProgramInfo");
  return binaries.at(std::ranges::find(devices, device) - devices.begin());
}

std::shared_ptr<Program> load_program(ContextId context, DeviceId device,
                                      const std::string& binary) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
  const Size size = binary.size();
  Status status = kSuccess;
  auto program =
      own(api().clCreateProgramWithBinary(context, 1, &device, &size, &bytes, nullptr, &status),
          api().clReleaseProgram);
  if (status != kSuccess) {
    fail<CompileError>("the driver refused a program binary with OpenCL error ", status);
  }
  build(program.get(), device, "");
  return std::make_shared<OpenClProgram>(std::move(program), device);
}

}  // namespace devferry::detail::opencl

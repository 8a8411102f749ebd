#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/opencl/api.hpp"
#include "runtime/backend.hpp"
#include "support/fork.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail::opencl {

class OpenClFunction final : public Function {
 public:
  OpenClFunction(std::shared_ptr<_cl_kernel> kernel, DeviceId device);

  std::int64_t max_block_size() const override { return max_block_size_; }

  /// Sets the arguments, and keeps other threads from changing them until `enqueue` returns.
  void with_arguments(std::span<const Argument> arguments, FunctionRef<void(KernelId)> enqueue);

 private:
  std::shared_ptr<_cl_kernel> kernel_;
  std::int64_t max_block_size_;
  Mutex mutex_;
  /// The by-value arguments that were last set, so that unchanged ones need not be set again.
  std::vector<std::vector<std::byte>> values_;
};

std::string compile_program(ContextId context, DeviceId device, const std::string& source,
                            std::span<const std::string> options);

std::shared_ptr<Program> load_program(ContextId context, DeviceId device,
                                      const std::string& binary);

}  // namespace devferry::detail::opencl

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "runtime/backend.hpp"

namespace devferry::detail::cpu {

// These are CUDA's limits, so that a launch that works on the CPU also works on CUDA.
inline constexpr std::int64_t kMaxBlockSize = 1024;
inline constexpr std::int64_t kMaxGridExtent = (std::int64_t{1} << 31) - 1;

/// Loads a binary from `compile`. Throws `CompileError` if the dynamic loader rejects it.
std::shared_ptr<Program> load_program(const std::string& binary);

/// Whether the calling thread's stack is known to have room for any kernel.
bool has_stack_for_kernels();

/// Turns the launches of one stream into jobs, which must run one at a time.
class Launcher {
 public:
  /// Returns a job that spreads the blocks over the thread pool and never throws. The job has its
  /// own copy of the arguments. `function` must come from `load_program` and outlive the job.
  std::function<void()> prepare(Function& function, const Launch& launch);

 private:
  void reserve_stacks(std::int64_t nbytes);

  std::shared_ptr<std::byte> stacks_;
  std::int64_t stacks_size_ = 0;
};

}  // namespace devferry::detail::cpu

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "runtime/backend.hpp"

namespace devferry::detail::cpu {

// CUDA's limits on a block, so that a launch that works here works there.
inline constexpr std::int64_t kMaxBlockSize = 1024;
inline constexpr std::int64_t kMaxGridExtent = (std::int64_t{1} << 31) - 1;

/// Opens what `compile` made. Throws `CompileError` if the loader refuses it.
std::shared_ptr<Program> load_program(const std::string& binary);

/// Whether the calling thread's stack is known to have room for any kernel.
bool has_stack_for_kernels();

/// Turns the launches of one stream into jobs, which must run one at a time.
class Launcher {
 public:
  /// A job that spreads the blocks over the thread pool, and never throws. It has its own copy of
  /// the arguments; `function`, which came from `load_program`, must outlive it.
  std::function<void()> prepare(Function& function, const Launch& launch);

 private:
  void reserve_stacks(std::int64_t nbytes);

  std::shared_ptr<std::byte> stacks_;
  std::int64_t stacks_size_ = 0;
};

}  // namespace devferry::detail::cpu

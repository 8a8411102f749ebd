#pragma once

#include <cstdint>

#include "array/copy_kernel_source.hpp"
#include "layout/plan.hpp"

namespace devferry::detail {

/// The most that one choice covers, so that kernels can count in 31 bits.
inline constexpr std::int64_t kMaxCopyKernelBytes = std::int64_t{1} << 30;

/// A kernel, and the loops that make it run one plan. Axes are innermost first.
struct CopyKernelChoice {
  CopyKernelForm form = {};
  Axes x = {};  ///< The groups of `CopyLoops`.
  Axes y = {};
  Axes rest = {};
  std::int64_t plane_words = 0;
  std::int64_t dst_step = 0;
  std::int64_t src_step = 0;
};

/// The fastest kernel for `plan`. Only the low bits of `positions` count: they are those of the
/// first run's two addresses, or-ed together.
CopyKernelChoice choose_copy_kernel(const CopyPlan& plan, std::int64_t positions);

std::int64_t index_count(const Axes& axes);

}  // namespace devferry::detail

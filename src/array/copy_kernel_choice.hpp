#pragma once

#include <cstdint>

#include "array/copy_kernel_source.hpp"
#include "layout/plan.hpp"

namespace devferry::detail {

/// The most bytes that one `CopyKernelChoice` covers, so that kernel indices fit in 31 bits.
inline constexpr std::int64_t kMaxCopyKernelBytes = std::int64_t{1} << 30;

/// A kernel, and the loops that make it run one plan. Axes are innermost first.
struct CopyKernelChoice {
  CopyKernelForm form = {};
  Axes x = {};  ///< `x`, `y` and `rest` are the three groups of loops in `CopyLoops`.
  Axes y = {};
  Axes rest = {};
  std::int64_t plane_words = 0;
  std::int64_t row_bytes = 0;
  std::int64_t dst_step = 0;
  std::int64_t src_step = 0;
};

/// Chooses the fastest kernel for `plan`. `positions` is the bitwise OR of the source and
/// destination addresses of the first run. Only its low bits matter.
CopyKernelChoice choose_copy_kernel(const CopyPlan& plan, std::int64_t positions);

/// Chooses the kernel that writes one value to every run of `plan`. `position` is the address of
/// the first run. Only its low bits matter.
CopyKernelChoice choose_fill_kernel(const CopyPlan& plan, std::int64_t position);

std::int64_t index_count(const Axes& axes);

}  // namespace devferry::detail

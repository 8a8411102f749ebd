#pragma once

#include <cstddef>

#include "hostcopy/simd/kernels.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Runs a plan that has a conversion on the calling thread, in loop order, with no preparation.
/// `dst` and `src` point to the plan's first run.
void convert_in_loops(const CopyPlan& plan, std::byte* dst, const std::byte* src,
                      const Kernels& kernels);

}  // namespace devferry::detail::hostcopy

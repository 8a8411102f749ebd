#pragma once

#include <cstddef>

#include "hostcopy/machine.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Runs a plan that has a conversion, in loop order.
void run_converting(const CopyPlan& plan, std::byte* dst, const std::byte* src,
                    const Machine& machine);

}  // namespace devferry::detail::hostcopy

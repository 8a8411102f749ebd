#pragma once

#include <cstdint>
#include <optional>

#include "array/copy_kernel_choice.hpp"
#include "layout/plan.hpp"

namespace devferry::detail {

/// Chooses a realigning kernel, if `plan` writes long contiguous rows of small pixels that lie
/// close together along some axis of the source. `plan` must not be ordered.
std::optional<CopyKernelChoice> choose_realigning(const CopyPlan& plan, Location dst, Location src);

}  // namespace devferry::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Copies `run` bytes at each index of `axes`, in loop order.
void copy_loops(std::byte* dst, const std::byte* src, std::int64_t run, std::span<const Axis> axes);

}  // namespace devferry::detail::hostcopy

#pragma once

#include <string_view>

#include "runtime/backend.hpp"

namespace devferry::detail {

/// Definitions that make one kernel source valid in `language`: `dv_u8` to `dv_u64`, `dv_i64`, the
/// 16-byte `dv_u128`, and the macros `DV_KERNEL`, `DV_GLOBAL`, `DV_SHARED`, `DV_BARRIER()`,
/// `DV_THREAD_X`, `DV_BLOCK_X`, `DV_BLOCK_DIM_X` and `DV_GRID_DIM_X`.
std::string_view dialect_prelude(Language language);

}  // namespace devferry::detail

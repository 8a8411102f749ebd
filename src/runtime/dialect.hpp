#pragma once

#include <string>
#include <string_view>

#include "runtime/backend.hpp"

namespace devferry::detail {

/// Definitions that make one kernel source valid in `language`: the types, qualifiers, coordinates
/// and functions that docs/kernels.md lists for the portable dialect. For devferry's own kernels a
/// device also has the 16-byte `dv_u128`, and `DV_THREAD_X`, `DV_BLOCK_X`, `DV_BLOCK_DIM_X` and
/// `DV_GRID_DIM_X`.
std::string dialect_prelude(Language language);

/// Follows the prelude where a user's kernel has barriers, and trades its speed for right results
/// on compilers that mistranslate those. Generated functions with barriers declare their variables
/// `DV_KEPT` for it.
std::string_view barrier_precautions(Language language);

/// What stops a compiler from fusing a product and a sum, which would round differently.
struct ExactArithmetic {
  std::string_view pragmas = {};
  std::string_view option = {};
};
ExactArithmetic exact_arithmetic(Language language);

}  // namespace devferry::detail

#pragma once

// The boundary between baseline code and the conversion loops that are built for a wider
// instruction set. The rules in simd/kernels.hpp apply.

#include <cstddef>
#include <cstdint>

#include "layout/number_types.hpp"

namespace devferry::detail::hostcopy {

/// Applies one `ConversionStep` to `count` contiguous elements. The two sides may be misaligned,
/// and must not overlap.
using StepLoop = void (*)(std::byte* dst, const std::byte* src, std::int64_t count);

// The arrays are plain, because `std::array` has inline member functions.
// NOLINTBEGIN(modernize-avoid-c-arrays)
struct NumberKernels {
  // Indexed by `NumberType`, the destination's first. Every step that `first_step` gives is here.
  // Any other cast is either null or a shortcut for several steps.
  StepLoop cast[kNumberTypeCount][kNumberTypeCount];
  StepLoop odd_float32[kNumberTypeCount];
  StepLoop reverse_bytes[kNumberTypeCount];

  /// Casts that write whole, aligned cache lines with streaming stores. Most are null.
  StepLoop stream[kNumberTypeCount][kNumberTypeCount];

  /// Copies whole, aligned cache lines with streaming stores. Null if there are none.
  void (*stream_lines)(std::byte* dst, const std::byte* src, std::int64_t nbytes);
};
// NOLINTEND(modernize-avoid-c-arrays)

/// Uses the target's baseline vectors, which on AArch64 are NEON.
extern const NumberKernels kBaselineNumberKernels;
extern const NumberKernels kAvx2NumberKernels;    ///< Defined on x86-64 only. Needs F16C too.
extern const NumberKernels kAvx512NumberKernels;  ///< Defined on x86-64 only.

}  // namespace devferry::detail::hostcopy

#pragma once

#include <cstdint>

#include "array/copy_kernel_source.hpp"
#include "layout/plan.hpp"

namespace devferry::detail {

/// The most bytes that one `CopyKernelChoice` covers, so that kernel indices fit in 31 bits.
inline constexpr std::int64_t kMaxCopyKernelBytes = std::int64_t{1} << 30;
/// In a shorter row, most of the widest words would lie partly outside the row.
inline constexpr std::int64_t kLongRow = 48;

/// A kernel, and the loops that make it run one plan. Axes are innermost first.
struct CopyKernelChoice {
  CopyKernelForm form = {};
  Axes x = {};  ///< `x`, `y` and `rest` are the three groups of loops in `CopyLoops`.
  Axes y = {};
  Axes rest = {};
  std::int64_t plane_words = 0;
  std::int64_t row_bytes = 0;
  std::int64_t source_row_pixels = 0;
  std::int64_t src_start = 0;  ///< From the first run to where the kernel's source offsets start.
  std::int64_t dst_step = 0;
  std::int64_t src_step = 0;
};

/// Chooses the fastest kernel for `plan`. `dst` and `src` are the locations of the first run.
CopyKernelChoice choose_copy_kernel(const CopyPlan& plan, Location dst, Location src);

/// Chooses the gather with the widest words. A gather can run any plan.
CopyKernelChoice choose_gather_kernel(const CopyPlan& plan, Location dst, Location src);

/// Chooses the kernel that writes one value to every run of `plan`, the first of which is at `dst`.
CopyKernelChoice choose_fill_kernel(const CopyPlan& plan, Location dst);

std::int64_t index_count(const Axes& axes);

/// The most aligned words that a row can touch, if it may start at any item.
std::int64_t words_in_row(const CopyKernelForm& form, std::int64_t row_bytes);

/// The widest word that divides each of the positions and strides whose bitwise OR is `bits`.
std::int64_t widest_word(std::int64_t bits);
std::int64_t position_bits(const Location& location);
std::int64_t stride_bits(const Axes& axes);

}  // namespace devferry::detail

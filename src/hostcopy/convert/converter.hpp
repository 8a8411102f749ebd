#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "hostcopy/convert/number_kernels.hpp"
#include "hostcopy/simd/kernels.hpp"
#include "layout/conversion_steps.hpp"

namespace devferry::detail::hostcopy {

/// Converts contiguous elements in host memory. It is plain data that takes nanoseconds to make,
/// and threads may share one.
///
/// The two sides may be misaligned, and must not overlap. No byte outside the elements is read or
/// written. The results do not depend on the thread's floating-point mode.
class Converter {
 public:
  /// Uses the same instruction set as `kernels`.
  Converter(const Conversion& conversion, const Kernels& kernels);

  void convert(std::byte* dst, const std::byte* src, std::int64_t count) const;

  /// Like `convert`, for data that is not in the cache: it prefetches the source, and writes whole
  /// cache lines with streaming stores if the instruction set has them. Call `Kernels::fence`
  /// before another thread reads the result.
  void stream(std::byte* dst, const std::byte* src, std::int64_t count) const;

 private:
  /// Runs all steps on at most one block of elements.
  void convert_block(std::byte* dst, const std::byte* src, std::int64_t count) const;

  /// The elements fill whole, aligned cache lines of the destination.
  void stream_lines(std::byte* dst, const std::byte* src, std::int64_t count) const;

  const NumberKernels* kernels_;
  std::array<StepLoop, kMaxConversionSteps> steps_{};
  std::size_t step_count_ = 0;
  StepLoop streaming_cast_ = nullptr;  ///< Does the whole conversion, if it is not null.
  bool depends_on_float_mode_ = false;
  std::int64_t dst_size_;
  std::int64_t src_size_;
};

}  // namespace devferry::detail::hostcopy

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "hostcopy/simd/kernels.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Copies a tile as a stack of matrices. Each side of a matrix may be made of several axes.
class TransposeTile {
 public:
  static constexpr const char* kName = "tiled transpose";

  /// Returns nullopt unless there is a kernel for the run's size, and the source and destination
  /// each have their own axes that are contiguous for long enough to fill its vectors.
  static std::optional<TransposeTile> prepare(const CopyPlan& tile, const Kernels& kernels);

  void copy(std::byte* dst, const std::byte* src) const;

 private:
  Transposer kernel_ = nullptr;
  std::vector<std::int64_t> row_starts_;
  std::vector<std::int64_t> column_starts_;
  std::vector<Offsets> matrices_;
};

}  // namespace devferry::detail::hostcopy

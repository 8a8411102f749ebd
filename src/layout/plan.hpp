#pragma once

#include <cstdint>

#include "devferry/detail/small_vector.hpp"
#include "devferry/layout.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// One loop of a copy. Strides count bytes.
struct Axis {
  std::int64_t extent = 1;
  std::int64_t dst_stride = 0;
  std::int64_t src_stride = 0;

  friend bool operator==(const Axis&, const Axis&) = default;
};

using Axes = SmallVector<Axis, 6>;

/// A copy, described as nested loops around a `memcpy` of `run` bytes. A plan has no element type:
/// a transpose of `float32` has a run of 4, and a byte swap has a run of 1 inside an axis with
/// source stride -1.
///
/// Every function here returns plans in the form that `simplify` gives.
struct CopyPlan {
  std::int64_t run = 0;         ///< 0 if there is nothing to copy.
  std::int64_t dst_offset = 0;  ///< Offset of the first run, and of the lowest byte written.
  std::int64_t src_offset = 0;  ///< Offset of the first run.
  Axes axes = {};               ///< Outermost first.

  std::int64_t bytes() const;
  ByteRange dst_span() const;
  ByteRange src_span() const;

  /// Whether runs may overwrite each other, so that they have to be written in loop order.
  bool is_ordered() const;
};

/// Rewrites a plan with the fewest and longest loops. In the result, every extent is at least 2,
/// destination strides are positive and in descending order, source strides may have any sign or be
/// zero, and no axis can be merged with its neighbour or into the run. If runs overwrite each
/// other, they are written in the same order as in NumPy.
CopyPlan simplify(const CopyPlan& plan);

/// The plan for two layouts of the same shape and item size.
CopyPlan plan_copy(const Layout& dst, const Layout& src);

/// Calls `visit` for consecutive pieces of at most `max_bytes` each, in loop order.
void for_each_piece(const CopyPlan& plan, std::int64_t max_bytes,
                    FunctionRef<void(const CopyPlan&)> visit);

/// Calls `visit` with the destination and source offsets of each index of `axes`, in loop order.
void for_each_index(const Axes& axes, FunctionRef<void(std::int64_t, std::int64_t)> visit);

}  // namespace devferry::detail

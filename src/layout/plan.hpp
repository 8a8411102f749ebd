#pragma once

#include <cstdint>
#include <optional>

#include "devferry/detail/small_vector.hpp"
#include "devferry/layout.hpp"
#include "layout/conversion.hpp"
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
/// The exception is a plan with a `conversion`. Its runs are whole elements, contiguous on both
/// sides, which take `run` bytes in the destination and `src_run()` bytes in the source.
///
/// Every function here returns plans in the form that `simplify` gives.
struct CopyPlan {
  std::int64_t run = 0;         ///< 0 if there is nothing to copy.
  std::int64_t dst_offset = 0;  ///< Offset of the first run, and of the lowest byte written.
  std::int64_t src_offset = 0;  ///< Offset of the first run.
  Axes axes = {};               ///< Outermost first.
  std::optional<Conversion> conversion = std::nullopt;

  /// The smallest part of a run that can be copied by itself, as a step of one.
  Axis unit() const {
    return conversion ? Axis{1, conversion->dst.size, conversion->src.size} : Axis{1, 1, 1};
  }
  /// The run as an innermost loop over its units.
  Axis run_as_axis() const {
    if (!conversion) return {run, 1, 1};
    return {run / conversion->dst.size, conversion->dst.size, conversion->src.size};
  }
  std::int64_t src_run() const { return run_as_axis().extent * unit().src_stride; }

  /// The bytes written, and the bytes read. Both count repeats.
  std::int64_t bytes() const;
  std::int64_t src_bytes() const;
  ByteRange dst_span() const;
  ByteRange src_span() const;

  /// Whether it is one `memcpy`.
  bool is_linear() const { return axes.empty() && !conversion; }
  /// Whether it converts to a type with fewer bytes, or with more.
  bool narrows() const { return conversion && conversion->dst.size < conversion->src.size; }
  bool widens() const { return conversion && conversion->dst.size > conversion->src.size; }

  /// Whether runs may overwrite each other, so that they have to be written in loop order.
  bool is_ordered() const;
};

/// Rewrites a plan with the fewest and longest loops. In the result, every extent is at least 2,
/// destination strides are positive and in descending order, source strides may have any sign or be
/// zero, and no axis can be merged with its neighbour or into the run. If runs overwrite each
/// other, they are written in the same order as in NumPy.
CopyPlan simplify(const CopyPlan& plan);

/// The plan for two layouts of the same shape. Without a conversion, they have the same item size.
CopyPlan plan_copy(const Layout& dst, const Layout& src,
                   const std::optional<Conversion>& conversion = std::nullopt);

/// Calls `visit` for consecutive pieces, in loop order. Each reads and writes at most `max_bytes`,
/// or one unit if that is more.
void for_each_piece(const CopyPlan& plan, std::int64_t max_bytes,
                    FunctionRef<void(const CopyPlan&)> visit);

/// Calls `visit` with the destination and source offsets of each index of `axes`, in loop order.
void for_each_index(const Axes& axes, FunctionRef<void(std::int64_t, std::int64_t)> visit);

}  // namespace devferry::detail

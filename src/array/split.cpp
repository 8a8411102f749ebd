#include "array/split.hpp"

#include <algorithm>
#include <cstdlib>
#include <functional>

namespace devferry::detail {
namespace {

/// Splits a piece with a dense staging layout, whose axes are nested in `order`, outermost first.
/// Axes that are not listed must be broadcast axes, whose data is staged only once.
Split split_through(const CopyPlan& piece, const Dims& order, bool follow_source_direction,
                    Converts converts) {
  Split split{piece, piece, converts == Converts::OnTheWayIn ? piece.run : piece.src_run()};
  CopyPlan& plain = converts == Converts::OnTheWayIn ? split.out : split.in;
  plain.conversion.reset();
  plain.run = split.nbytes;
  split.in.dst_offset = 0;
  for (std::size_t i = 0; i < piece.axes.size(); ++i) {
    split.in.axes[i].dst_stride = split.out.axes[i].src_stride = 0;
  }
  for (std::size_t i = order.size(); i-- > 0;) {
    const Axis& axis = piece.axes[order[i]];
    const bool backwards = follow_source_direction && axis.src_stride < 0;
    if (backwards) split.in.dst_offset += (axis.extent - 1) * split.nbytes;
    split.in.axes[order[i]].dst_stride = split.out.axes[order[i]].src_stride =
        backwards ? -split.nbytes : split.nbytes;
    split.nbytes *= axis.extent;
  }
  split.out.src_offset = split.in.dst_offset;
  return {simplify(split.in), simplify(split.out), split.nbytes};
}

Dims staged_axes(const CopyPlan& piece, bool include_broadcast) {
  Dims axes;
  for (std::size_t i = 0; i < piece.axes.size(); ++i) {
    if (include_broadcast || piece.axes[i].src_stride != 0) {
      axes.push_back(static_cast<std::int64_t>(i));
    }
  }
  return axes;
}

}  // namespace

Split split_like_destination(const CopyPlan& piece, bool expand_broadcasts, Converts converts) {
  return split_through(piece, staged_axes(piece, expand_broadcasts), false, converts);
}

Split split_like_source(const CopyPlan& piece, Converts converts) {
  Dims order = staged_axes(piece, false);
  std::ranges::sort(order, std::greater(),
                    [&](std::int64_t axis) { return std::abs(piece.axes[axis].src_stride); });
  const Split split = split_through(piece, order, true, converts);
  // If the elements overlap each other, their whole span has fewer bytes.
  const bool may_stage_span = !split.in.conversion;
  return may_stage_span && piece.src_span().size() < split.nbytes ? split_as_span(piece) : split;
}

Split split_as_span(const CopyPlan& piece) {
  const ByteRange span = piece.src_span();
  Split split{{span.size(), 0, span.begin}, piece, span.size()};
  split.out.src_offset -= span.begin;
  return split;
}

}  // namespace devferry::detail

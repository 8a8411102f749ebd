#pragma once

// Splits a copy into two, with dense staging memory between them.

#include <cstdint>

#include "layout/plan.hpp"

namespace devferry::detail {

/// `in` writes to `nbytes` of staging memory, and `out` reads from it.
struct Split {
  CopyPlan in;
  CopyPlan out;
  std::int64_t nbytes = 0;
};

/// Which half of a split converts, if the plan does. That decides which type the staging holds.
enum class Converts : std::uint8_t { OnTheWayIn, OnTheWayOut };

/// For a device that sends its elements to the staging, and one that receives them from it. The
/// device converts only if fewer bytes then cross its link.
inline Converts converts_to_send(const CopyPlan& piece, bool can_convert) {
  return can_convert && piece.narrows() ? Converts::OnTheWayIn : Converts::OnTheWayOut;
}
inline Converts converts_to_receive(const CopyPlan& piece, bool can_convert) {
  return can_convert && piece.widens() ? Converts::OnTheWayOut : Converts::OnTheWayIn;
}

/// The staging is in the destination's axis order, so `out` only has to add the gaps between
/// elements. Unless `expand_broadcasts` is set, repeated data is staged only once.
Split split_like_destination(const CopyPlan& piece, bool expand_broadcasts, Converts converts);

/// The staging is in the source's axis order, so `in` only has to remove the gaps between elements.
Split split_like_source(const CopyPlan& piece, Converts converts);

/// The staging is an image of the source's whole span, gaps included, so `in` is linear.
Split split_as_span(const CopyPlan& piece);

}  // namespace devferry::detail

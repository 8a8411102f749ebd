#pragma once

#include "devferry/layout.hpp"

namespace devferry::detail {

/// Whether two layouts over the same memory share a byte. Exact, so two columns of a matrix share
/// none, except that it answers true where telling would take too long.
bool may_overlap(const Layout& a, const Layout& b);

/// Whether two elements of one layout share a byte, as in a broadcast or a sliding window. It also
/// answers true for the rare axes that interleave without meeting.
bool may_overlap_itself(const Layout& layout);

}  // namespace devferry::detail

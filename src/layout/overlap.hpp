#pragma once

#include "devferry/layout.hpp"

namespace devferry::detail {

/// Whether two layouts over the same memory share a byte. The test is exact, so two columns of a
/// matrix do not overlap. If deciding would take too long, it returns true.
bool may_overlap(const Layout& a, const Layout& b);

/// Whether two elements of one layout share a byte, as in a broadcast or a sliding window. It also
/// returns true in the rare case of axes that interleave without sharing a byte.
bool may_overlap_itself(const Layout& layout);

}  // namespace devferry::detail

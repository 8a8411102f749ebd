#pragma once

#include "devferry/layout.hpp"

namespace devferry::detail {

/// Whether two layouts over the same memory share a byte. Exact, so two columns of a matrix share
/// none, except that it answers true where telling would take too long.
bool may_overlap(const Layout& a, const Layout& b);

}  // namespace devferry::detail

#pragma once

#include "devferry/tree.hpp"

namespace devferry::detail {

/// The same tree over copies of its arrays, in host memory that later snapshots reuse. Saving it
/// gives the file that `tree` would give. It refers to none of the original memory.
Tree snapshot_of(const Tree& tree);

}  // namespace devferry::detail

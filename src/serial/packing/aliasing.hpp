#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "devferry/array.hpp"

namespace devferry::detail {

/// For each array, the index of the first one in its group. Arrays are in one group if they share a
/// byte, directly or through others, or if telling would take too long. It goes by address, so
/// separate imports count, and takes close to linear time.
std::vector<std::size_t> group_by_shared_bytes(std::span<const Array> arrays);

}  // namespace devferry::detail

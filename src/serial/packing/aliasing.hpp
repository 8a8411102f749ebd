#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "devferry/array.hpp"

namespace devferry::detail {

/// Returns, for each array, the index of the first array in its group. Arrays are in the same group
/// if they share a byte, directly or through other arrays, or if ruling that out would take too
/// long. It compares addresses, so it also detects separate imports of the same memory. It takes
/// close to linear time.
std::vector<std::size_t> group_by_shared_bytes(std::span<const Array> arrays);

}  // namespace devferry::detail

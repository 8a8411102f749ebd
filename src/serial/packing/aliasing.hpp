#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "devferry/array.hpp"

namespace devferry::detail {

/// Equal for arrays that are the same elements of the same memory, with the same type.
using ArrayIdentity = std::pair<std::vector<std::int64_t>, std::string>;
ArrayIdentity identity_of(const Array& array);

/// The same for elements within one space.
ArrayIdentity identity_of(const DType& dtype, const Layout& layout);

/// Returns, for each array, the index of the first array in its group. Arrays are in the same group
/// if they share a byte, directly or through other arrays, or if ruling that out would take too
/// long. It compares addresses, so it also detects separate imports of the same memory. It takes
/// close to linear time.
std::vector<std::size_t> group_by_shared_bytes(std::span<const Array> arrays);

}  // namespace devferry::detail

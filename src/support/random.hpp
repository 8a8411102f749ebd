#pragma once

#include <cstdint>

namespace devferry::detail {

/// A number from the kernel, which no other process will guess or repeat, not even a forked one.
std::uint64_t random_number();

}  // namespace devferry::detail

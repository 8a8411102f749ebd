#pragma once

// Checks that the ranks which have an array have the same values, since only one copy is written.

#include <set>
#include <span>
#include <string>

#include "devferry/tree.hpp"

namespace devferry::detail {

/// This rank's message for `compare_replicas`: checksums of those of `names` that `tree` has.
std::string checksum_replicas(const Tree& tree, const std::set<std::string>& names);

/// `messages` has one from each rank. Throws `std::invalid_argument` for an array that differs.
void compare_replicas(std::span<const std::string> messages, const std::set<std::string>& names);

}  // namespace devferry::detail

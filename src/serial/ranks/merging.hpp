#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "devferry/tree.hpp"

namespace devferry::detail {

struct RankTree {
  std::size_t rank = 0;
  const Tree* tree = nullptr;
};

enum class OnConflict : std::uint8_t { Refuse, KeepFirst };

/// The union of trees that hold only plain values. A dict gets the keys of all, and null gives way
/// to anything else. A refusal is a `std::invalid_argument` that names the leaf and two ranks.
Tree merge_trees(std::span<const RankTree> trees, OnConflict on_conflict);

/// Throws the `std::invalid_argument` for a leaf that two ranks have with different values.
[[noreturn]] void refuse_differing(std::string_view name, std::size_t rank, std::size_t other_rank);

}  // namespace devferry::detail

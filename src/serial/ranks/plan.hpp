#pragma once

// Decides, from what all ranks report, which rank writes what. It is a pure function, so every rank
// comes to the same plan. Its time and memory grow with the number of shards.

#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "serial/format/sharded_manifest.hpp"

namespace devferry::detail {

/// The two parts of a `RankReport`. Ranks with equal outlines should share one text.
struct ReportView {
  std::string_view outline;
  std::string_view boxes;
};

struct ShardedPlan {
  /// Its `files` are empty. The number of a file is that of its rank.
  ShardedManifest manifest;
  /// The whole arrays that several ranks have, and whose values must therefore be the same.
  std::set<std::string> to_compare;
};

/// Throws `std::invalid_argument` unless the reports, one for each rank, make up one tree.
ShardedPlan plan_sharded(std::span<const ReportView> reports);

/// The dict, by name, of what `rank` writes of its `tree`.
Tree share_of(const Tree& tree, std::size_t rank, const ShardedManifest& manifest);

/// The same for a rank that writes all that it has.
Tree whole_share(const Tree& tree);

}  // namespace devferry::detail

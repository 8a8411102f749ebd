#pragma once

// The stages of a save by ranks, for a program that does the communication itself and has already
// decided which rank writes what, as `torch.distributed.checkpoint` does.

#include <filesystem>
#include <span>

#include "serial/ranks/folder.hpp"
#include "serial/ranks/outline.hpp"

namespace devferry::detail {

/// For one rank, before any writes: creates the folder, and removes what failed saves left. The
/// folder is not held meanwhile, since the program may never come back after a failure.
void prepare_folder(Store& store, const std::filesystem::path& folder);

struct WrittenShare {
  RankFile file;
  RankReport report;
};

/// Writes every array and shard in `tree`. The group needs no `all_gather`.
WrittenShare write_share(Store& store, const std::filesystem::path& folder, const Tree& tree,
                         const Group& group);

/// For one rank, after all writes. `tree` is the whole tree, with null for each array.
void commit_shares(Store& store, const std::filesystem::path& folder,
                   std::span<const WrittenShare> shares, Tree tree, Tree notes);

}  // namespace devferry::detail

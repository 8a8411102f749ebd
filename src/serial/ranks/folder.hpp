#pragma once

// The folder of a checkpoint of ranks. Readers follow the manifest, so replacing that is the
// commit. Every save gives its files new names, so it never touches those of the checkpoint before
// it.

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "serial/format/sharded_manifest.hpp"

namespace devferry::detail {

/// What the one rank that commits does to the folder. The store must outlive it.
class PendingFolder {
 public:
  /// Creates the folder if need be, and keeps other saves out.
  PendingFolder(Store& store, std::filesystem::path folder, bool durable);

  /// Unless the save was committed, removes the files that its ranks have written so far.
  ~PendingFolder();

  PendingFolder(const PendingFolder&) = delete;
  PendingFolder& operator=(const PendingFolder&) = delete;

  /// Removes what killed saves left. Call it before any rank writes.
  void remove_litter() const;

  /// Checks that every file is there, replaces the manifest, and removes the older files.
  void commit(const ShardedManifest& manifest);

 private:
  Store& store_;
  const std::filesystem::path folder_;
  const bool durable_;
  const std::shared_ptr<void> hold_;
  bool is_committed_ = false;
};

/// Writes one rank's share as a new file. `options.group` must be set.
RankFile write_rank_file(Store& store, const std::filesystem::path& folder, const Tree& share,
                         const SaveOptions& options);

/// Whether the folder holds a committed checkpoint of ranks.
bool is_committed(Store& store, const std::filesystem::path& folder);

/// Removes a checkpoint of ranks, whole or partial, and its folder unless that has other files.
void remove_sharded(Store& store, const std::filesystem::path& folder);

}  // namespace devferry::detail

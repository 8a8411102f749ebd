#pragma once

#include <exception>
#include <filesystem>
#include <functional>
#include <memory>

#include "devferry/checkpoint.hpp"

namespace devferry::detail {

/// Work for the rank that commits. A failure of either is that of the save, on all ranks.
struct CommitHooks {
  /// Its result is kept until the save ends.
  std::function<std::shared_ptr<void>()> before_writing = nullptr;
  std::function<void()> after_commit = nullptr;
};

/// `options.group` must be set. `notes` are the `Contents::notes` to record.
void save_collectively(Store& store, const std::filesystem::path& folder, const Tree& tree,
                       const Tree& notes, const SaveOptions& options, const CommitHooks& hooks);

/// Takes the place of `save_collectively` on a rank that failed before it got there, so that the
/// other ranks throw instead of waiting. Throws `failure`.
void abandon_collective_save(const Group& group, const std::exception_ptr& failure);

}  // namespace devferry::detail

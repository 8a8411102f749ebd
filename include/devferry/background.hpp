#pragma once

// Saves that go on while the program computes. The program's exit waits for them.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "devferry/checkpoint.hpp"

namespace devferry {

namespace detail {
class SaveJob;
class StepFolder;
}  // namespace detail

/// A cheap, thread-safe handle to a background save. If the save fails and nobody calls `wait`, the
/// failure is printed to stderr.
class PendingSave {
 public:
  bool done() const;

  /// Returns once the save is committed, or throws what `save` would have thrown.
  void wait() const;

  // For devferry's own use.
  explicit PendingSave(std::shared_ptr<detail::SaveJob> job) : job_(std::move(job)) {}

 private:
  std::shared_ptr<detail::SaveJob> job_;
};

/// Like `save`, but returns once the arrays have been copied, so that they are free to change. With
/// two saves in flight, it first waits for one. Saves to one path commit in the order of their
/// calls. `options.progress` is called on the save's own thread.
PendingSave save_async(const std::filesystem::path& path, const Tree& tree,
                       const SaveOptions& options = {});
PendingSave save_async(std::shared_ptr<Store> store, const std::filesystem::path& path,
                       const Tree& tree, const SaveOptions& options = {});

struct ManagerOptions {
  /// How many of the highest steps to keep. By default, all stay.
  std::optional<std::int64_t> keep = std::nullopt;
  Group group = {};
};

/// Keeps numbered checkpoints in one folder. A handle, for one thread at a time. If a save has
/// failed and nobody has waited for it, the next call other than `path` throws its exception.
class CheckpointManager {
 public:
  explicit CheckpointManager(const std::filesystem::path& folder,
                             const ManagerOptions& options = {});
  CheckpointManager(std::shared_ptr<Store> store, const std::filesystem::path& folder,
                    const ManagerOptions& options = {});

  /// Waits for the save before it, and then saves in the background. Once this step is durable,
  /// lower ones beyond `keep` are deleted.
  PendingSave save(std::int64_t step, const Tree& tree);

  void wait();

  /// The committed steps, in ascending order.
  std::vector<std::int64_t> steps() const;
  std::optional<std::int64_t> latest() const;

  /// What to pass to `load`. The step need not exist.
  std::filesystem::path path(std::int64_t step) const;

 private:
  std::shared_ptr<detail::StepFolder> folder_;
};

}  // namespace devferry

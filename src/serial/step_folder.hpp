#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "devferry/background.hpp"
#include "serial/save.hpp"

namespace devferry::detail {

/// The state behind a `CheckpointManager`. Each step is a checkpoint of ranks in a folder of its
/// own, even for one process, so that a job may come back with any number of them.
class StepFolder {
 public:
  StepFolder(std::shared_ptr<Store> store, const std::filesystem::path& folder,
             ManagerOptions options);

  /// Throws `std::invalid_argument` for a negative step.
  static std::string name_of(std::int64_t step);

  std::filesystem::path path(std::int64_t step) const { return folder_ / name_of(step); }

  std::shared_ptr<SaveJob> save(std::int64_t step, const Tree& tree, Tree notes);
  void wait();
  std::vector<std::int64_t> steps();
  std::optional<std::int64_t> latest();

 private:
  class Housekeeping;

  std::shared_ptr<SaveJob> newest();
  void throw_any_failure();

  const std::shared_ptr<Store> store_;
  const std::filesystem::path folder_;
  const ManagerOptions options_;
  const std::shared_ptr<Housekeeping> housekeeping_;
  Mutex mutex_;
  std::shared_ptr<SaveJob> newest_;
};

}  // namespace devferry::detail

#include "serial/step_folder.hpp"

#include <algorithm>
#include <charconv>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "serial/io/local_store.hpp"
#include "serial/io/model_folder.hpp"
#include "serial/ranks/folder.hpp"
#include "serial/ranks/rounds.hpp"

namespace devferry {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";

/// The steps that have a folder, committed or not, in ascending order.
std::vector<std::int64_t> steps_in(Store& store, const fs::path& folder) {
  std::vector<std::int64_t> steps;
  for (const std::string& name : store.list(folder).value_or(std::vector<std::string>())) {
    std::int64_t step = -1;
    if (name.starts_with(kStepPrefix))
      std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (step >= 0 && name == StepFolder::name_of(step)) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

/// What the committing rank does around the save of one step.
class Housekeeping {
 public:
  Housekeeping(std::shared_ptr<Store> store, fs::path folder)
      : store_(std::move(store)), folder_(std::move(folder)) {}

  /// Keeps other managers out, and removes the steps that killed saves left.
  void begin() {
    if (store_.get() == &local_store()) make_folders(folder_);
    hold_ = store_->hold_folder(folder_);
    for (const std::int64_t step : steps_in(*store_, folder_)) {
      if (is_committed(*store_, path(step))) {
        committed_.push_back(step);
      } else {
        remove_sharded(*store_, path(step));
      }
    }
  }

  /// Higher steps than `saved` stay, since it is not newer than those. They count towards `keep`.
  void end(std::int64_t saved, std::optional<std::int64_t> keep) {
    std::erase(committed_, saved);
    for (std::int64_t i = 0; keep && i + *keep <= std::ssize(committed_); ++i) {
      if (committed_[i] < saved) remove_sharded(*store_, path(committed_[i]));
    }
    hold_.reset();
  }

 private:
  fs::path path(std::int64_t step) const { return folder_ / StepFolder::name_of(step); }

  const std::shared_ptr<Store> store_;
  const fs::path folder_;
  std::shared_ptr<void> hold_;
  std::vector<std::int64_t> committed_;
};

}  // namespace

StepFolder::StepFolder(std::shared_ptr<Store> store, const fs::path& folder, ManagerOptions options)
    : store_(std::move(store)),
      folder_(store_ ? anchored(*store_, folder) : folder),
      options_(std::move(options)) {
  if (!store_) fail<std::invalid_argument>("CheckpointManager: the store is null");
  if (options_.keep.value_or(1) < 1) {
    fail<std::invalid_argument>("keep must be at least 1, not ", *options_.keep);
  }
  check_group(options_.group);
}

std::string StepFolder::name_of(std::int64_t step) {
  if (step < 0) fail<std::invalid_argument>("a step cannot be negative, as ", step, " is");
  return concat(kStepPrefix, with_digits(step, 8));
}

std::shared_ptr<SaveJob> StepFolder::save(std::int64_t step, const Tree& tree, Tree notes) {
  SaveRequest request{store_, {}, {.group = options_.group}, std::move(notes)};
  try {
    request.path = path(step);
    // Waiting lets every rank learn of a failure in the same call.
    wait();
  } catch (...) {
    abandon_in_background(options_.group, std::current_exception());
    throw;
  }
  const auto housekeeping = std::make_shared<Housekeeping>(store_, folder_);
  request.hooks = {[housekeeping] { housekeeping->begin(); },
                   [housekeeping, step, keep = options_.keep] { housekeeping->end(step, keep); }};
  const std::shared_ptr<SaveJob> job = save_in_background(std::move(request), tree);
  std::shared_ptr<SaveJob> older = job;  // It is dropped after the lock is released.
  const std::scoped_lock lock(mutex_);
  newest_.swap(older);
  return job;
}

std::shared_ptr<SaveJob> StepFolder::newest() {
  const std::scoped_lock lock(mutex_);
  return newest_ && newest_->is_ours() ? newest_ : nullptr;
}

void StepFolder::throw_any_failure() {
  const std::shared_ptr<SaveJob> job = newest();
  if (job && job->is_done() && job->failure() && !job->mark_seen())
    std::rethrow_exception(job->failure());
}

void StepFolder::wait() {
  if (const std::shared_ptr<SaveJob> job = newest()) job->wait();
  throw_any_failure();
}

std::vector<std::int64_t> StepFolder::steps() {
  throw_any_failure();
  std::vector<std::int64_t> steps = steps_in(*store_, folder_);
  std::erase_if(steps, [&](std::int64_t step) { return !is_committed(*store_, path(step)); });
  return steps;
}

}  // namespace detail

CheckpointManager::CheckpointManager(const std::filesystem::path& folder,
                                     const ManagerOptions& options)
    : CheckpointManager(detail::borrowed(detail::local_store()), folder, options) {}

CheckpointManager::CheckpointManager(std::shared_ptr<Store> store,
                                     const std::filesystem::path& folder,
                                     const ManagerOptions& options)
    : folder_(std::make_shared<detail::StepFolder>(std::move(store), folder, options)) {}

PendingSave CheckpointManager::save(std::int64_t step, const Tree& tree) {
  return PendingSave(folder_->save(step, tree, nullptr));
}

void CheckpointManager::wait() { folder_->wait(); }
std::vector<std::int64_t> CheckpointManager::steps() const { return folder_->steps(); }
std::filesystem::path CheckpointManager::path(std::int64_t step) const {
  return folder_->path(step);
}

std::optional<std::int64_t> CheckpointManager::latest() const {
  const std::vector<std::int64_t> all = steps();
  return all.empty() ? std::nullopt : std::optional(all.back());
}

}  // namespace devferry

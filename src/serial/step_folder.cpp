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

}  // namespace

/// What the committing rank does around the save of each step. Those come one at a time.
class StepFolder::Housekeeping {
 public:
  Housekeeping(std::shared_ptr<Store> store, fs::path folder)
      : store_(std::move(store)), folder_(std::move(folder)) {}

  /// Removes the steps that killed saves left. The result keeps other managers out.
  std::shared_ptr<void> begin() {
    if (store_.get() == &local_store()) make_folders(folder_);
    std::shared_ptr<void> hold = store_->hold_folder(folder_);
    const std::vector<std::int64_t> known = std::exchange(committed_, {});
    for (const std::int64_t step : steps_in(*store_, folder_)) {
      if (std::ranges::binary_search(known, step) || is_committed(*store_, path(step))) {
        committed_.push_back(step);
      } else {
        remove(step);
      }
    }
    return hold;
  }

  /// Higher steps than `saved` stay, since it is not newer than those. They count towards `keep`.
  void end(std::int64_t saved, std::int64_t keep) {
    std::vector<std::int64_t> others = std::exchange(committed_, {});
    std::erase(others, saved);
    for (std::int64_t i = 0; i < std::ssize(others); ++i) {
      if (others[i] < saved && std::ssize(others) - i >= keep) {
        remove(others[i]);
      } else {
        committed_.push_back(others[i]);
      }
    }
  }

 private:
  fs::path path(std::int64_t step) const { return folder_ / name_of(step); }

  void remove(std::int64_t step) const {
    try {
      // A link leads to the checkpoint of another run.
      if (store_.get() != &local_store() || !fs::is_symlink(path(step)))
        remove_sharded(*store_, path(step));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save tries again.
    }
  }

  const std::shared_ptr<Store> store_;
  const fs::path folder_;
  std::vector<std::int64_t> committed_;  ///< Kept, so that each step is probed only once.
};

StepFolder::StepFolder(std::shared_ptr<Store> store, const fs::path& folder, ManagerOptions options)
    : store_(std::move(store)),
      folder_(store_ ? anchored(*store_, folder) : folder),
      options_(std::move(options)),
      housekeeping_(std::make_shared<Housekeeping>(store_, folder_)) {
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
  const std::shared_ptr<SaveJob> previous = newest();
  try {
    request.path = path(step);
    // Waiting lets every rank learn of a failure in the same call.
    if (previous) previous->wait();
  } catch (...) {
    abandon_in_background(options_.group, std::current_exception());
    throw;
  }
  // If a skipped save made this rank skip the next, the ranks would take turns at that for ever.
  if (previous && previous->failure() &&
      describe_failure(previous->failure()).kind != Failure::Kind::Skipped &&
      !previous->mark_seen()) {
    const SkippedSave skipped("it skipped this step, to raise the error of the step before");
    abandon_in_background(options_.group, std::make_exception_ptr(skipped));
    std::rethrow_exception(previous->failure());
  }
  request.hooks.before_writing = [housekeeping = housekeeping_] { return housekeeping->begin(); };
  if (options_.keep) {
    request.hooks.after_commit = [housekeeping = housekeeping_, step, keep = *options_.keep] {
      housekeeping->end(step, keep);
    };
  }
  std::shared_ptr<SaveJob> job = save_in_background(std::move(request), tree);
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

std::optional<std::int64_t> StepFolder::latest() {
  throw_any_failure();
  const std::vector<std::int64_t> steps = steps_in(*store_, folder_);
  const auto found = std::find_if(steps.rbegin(), steps.rend(), [&](std::int64_t step) {
    return is_committed(*store_, path(step));
  });
  return found != steps.rend() ? std::optional(*found) : std::nullopt;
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

std::optional<std::int64_t> CheckpointManager::latest() const { return folder_->latest(); }

}  // namespace devferry

#include "serial/save.hpp"

#include <utility>
#include <vector>

#include "devferry/background.hpp"
#include "serial/background/tree_snapshot.hpp"
#include "serial/format/header_writer.hpp"
#include "serial/io/folder_writer.hpp"
#include "serial/io/local_file.hpp"
#include "serial/io/local_store.hpp"
#include "serial/io/writer.hpp"
#include "serial/ranks/rounds.hpp"

namespace devferry {
namespace detail {
namespace {

namespace fs = std::filesystem;

Turn turn_of(const SaveRequest& request) {
  std::error_code unresolved;
  fs::path place = request.store.get() == &local_store()
                       ? fs::weakly_canonical(anchored(local_store(), request.path), unresolved)
                       : request.path;
  if (unresolved) place = request.path;
  if (!place.has_filename()) place = place.parent_path();
  const std::optional<Group>& group = request.options.group;
  return {place, group ? std::optional(group->rank) : std::nullopt};
}

void write(const SaveRequest& request, const Tree& tree) {
  const auto& [store, path, options, notes, hooks] = request;
  if (options.group) {
    save_collectively(*store, path, tree, notes, options, hooks);
    return;
  }
  const Tree* any_notes = notes.get_if<std::nullptr_t>() == nullptr ? &notes : nullptr;
  if (!options.max_shard_size) {
    PlannedFile plan = plan_file(tree, options.metadata, {.notes = any_notes});
    replace_file(*store, path, plan, options.durable, options.progress);
    return;
  }
  const std::vector<Tree> shards = split_into_shards(tree, *options.max_shard_size);
  std::vector<PlannedFile> plans;
  plans.reserve(shards.size());
  for (const Tree& shard : shards) {
    plans.push_back(
        plan_file(shard, options.metadata, plans.empty() ? Extras{any_notes, &tree} : Extras{}));
  }
  replace_with_shards(*store, path, plans, options.durable, options.progress);
}

}  // namespace

fs::path anchored(const Store& store, const fs::path& path) {
  if (&store != &local_store() || path.empty()) return path;
  check_path(path);
  return fs::absolute(path);
}

void save_now(const SaveRequest& request, const Tree& tree) {
  if (has_background_saves()) wait_for_turn(turn_of(request));
  write(request, tree);
}

std::shared_ptr<SaveJob> save_in_background(SaveRequest request, const Tree& tree) {
  const std::optional<Group> group = request.options.group;
  if (group) check_group(*group);
  try {
    if (!request.store) fail<std::invalid_argument>("save_async: the store is null");
    request.path = anchored(*request.store, request.path);
    check_metadata(request.options.metadata);
    return SaveJob::start(turn_of(request), [&] {
      return [request = std::move(request), snapshot = snapshot_of(tree)] {
        write(request, snapshot);
      };
    });
  } catch (...) {
    if (group) abandon_in_background(*group, std::current_exception());
    throw;
  }
}

void abandon_now(const Group& group, const std::exception_ptr& failure) {
  wait_for_turn({"", group.rank});
  abandon_collective_save(group, failure);
}

void abandon_in_background(const Group& group, const std::exception_ptr& failure) {
  if (group.size == 1) return;
  SaveJob::start_unwatched({"", group.rank}, [=] { abandon_collective_save(group, failure); });
}

}  // namespace detail

void save(Store& store, const std::filesystem::path& path, const Tree& tree,
          const SaveOptions& options) {
  detail::save_now({detail::borrowed(store), path, options}, tree);
}

void save(const std::filesystem::path& path, const Tree& tree, const SaveOptions& options) {
  save(detail::local_store(), path, tree, options);
}

PendingSave save_async(std::shared_ptr<Store> store, const std::filesystem::path& path,
                       const Tree& tree, const SaveOptions& options) {
  return PendingSave(detail::save_in_background({std::move(store), path, options}, tree));
}

PendingSave save_async(const std::filesystem::path& path, const Tree& tree,
                       const SaveOptions& options) {
  return save_async(detail::borrowed(detail::local_store()), path, tree, options);
}

bool PendingSave::done() const { return job_->is_done(); }

void PendingSave::wait() const {
  job_->wait();
  job_->mark_seen();
  if (job_->failure()) std::rethrow_exception(job_->failure());
}

}  // namespace devferry

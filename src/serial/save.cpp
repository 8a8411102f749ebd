#include "serial/save.hpp"

#include <vector>

#include "serial/format/header_writer.hpp"
#include "serial/io/folder_writer.hpp"
#include "serial/io/local_store.hpp"
#include "serial/io/writer.hpp"

namespace devferry {

void detail::save_with_notes(Store& store, const std::filesystem::path& path, const Tree& tree,
                             const SaveOptions& options, const Tree* notes) {
  if (!options.max_shard_size) {
    PlannedFile plan = plan_file(tree, options.metadata, {.notes = notes});
    replace_file(store, path, plan, options.durable, options.progress);
    return;
  }
  const std::vector<Tree> shards = split_into_shards(tree, *options.max_shard_size);
  std::vector<PlannedFile> plans;
  plans.reserve(shards.size());
  for (const Tree& shard : shards) {
    plans.push_back(
        plan_file(shard, options.metadata, plans.empty() ? Extras{notes, &tree} : Extras{}));
  }
  replace_with_shards(store, path, plans, options.durable, options.progress);
}

void save(Store& store, const std::filesystem::path& path, const Tree& tree,
          const SaveOptions& options) {
  detail::save_with_notes(store, path, tree, options, nullptr);
}

void save(const std::filesystem::path& path, const Tree& tree, const SaveOptions& options) {
  save(detail::local_store(), path, tree, options);
}

}  // namespace devferry

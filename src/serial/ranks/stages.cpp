#include "serial/ranks/stages.hpp"

#include <utility>
#include <vector>

#include "serial/io/local_store.hpp"
#include "serial/ranks/plan.hpp"

namespace devferry::detail {

void prepare_folder(Store& store, const std::filesystem::path& folder) {
  if (&store == &local_store()) make_folders(folder);
  PendingFolder(store, folder, true).remove_litter();
}

WrittenShare write_share(Store& store, const std::filesystem::path& folder, const Tree& tree,
                         const Group& group) {
  RankReport report = report_tree(tree, nullptr, {});
  return {write_rank_file(store, folder, whole_share(tree), {.group = group}), std::move(report)};
}

void commit_shares(Store& store, const std::filesystem::path& folder,
                   std::span<const WrittenShare> shares, Tree tree, Tree notes) {
  PendingFolder pending(store, folder, true);
  std::vector<ReportView> reports;
  for (const WrittenShare& share : shares)
    reports.push_back({share.report.outline, share.report.boxes});
  ShardedManifest manifest = plan_sharded(reports).manifest;
  for (const WrittenShare& share : shares) manifest.files.push_back(share.file);
  manifest.tree = std::move(tree);
  manifest.notes = std::move(notes);
  check_names(manifest);
  pending.commit(manifest);
}

}  // namespace devferry::detail

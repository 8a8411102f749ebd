#include "serial/ranks/collective.hpp"

#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "serial/format/format.hpp"
#include "serial/format/leaves.hpp"
#include "serial/ranks/folder.hpp"
#include "serial/ranks/outline.hpp"
#include "serial/ranks/plan.hpp"
#include "serial/ranks/replicas.hpp"
#include "serial/ranks/rounds.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

constexpr std::size_t kHashBytes = sizeof(std::size_t);

/// One rank's part in a save. Rank 0 also holds the folder and commits.
class CollectiveSave {
 public:
  CollectiveSave(Store& store, const std::filesystem::path& folder, const Tree& tree,
                 const SaveOptions& options)
      : store_(store), path_(folder), tree_(tree), options_(options), group_(*options.group) {}

  void run(const Tree& notes, const CommitHooks& hooks) {
    exchange_reports(notes, hooks);
    const std::vector<std::string> checksums = run_round(group_, [&] {
      plan();
      return checksum_replicas(tree_, plan_.to_compare);
    });
    const std::vector<std::string> files = run_round(group_, [&] {
      compare_replicas(checksums, plan_.to_compare);
      return write();
    });
    run_round(group_, [&] {
      if (folder_) commit(files, hooks);
      return "";
    });
  }

 private:
  /// Each rank sends the hash of its outline and its boxes. Then the first rank with each hash
  /// sends its outline.
  void exchange_reports(const Tree& notes, const CommitHooks& hooks) {
    RankReport own;
    summaries_ = run_round(group_, [&] {
      if (options_.max_shard_size) {
        fail<std::invalid_argument>("with a group, each rank writes one file, so there is no ",
                                    "max_shard_size; `devferry export` cuts a model to size");
      }
      own = report_tree(tree_, notes, options_.metadata);
      if (group_.rank == 0) {
        if (hooks.before_writing) hold_ = hooks.before_writing();
        folder_.emplace(store_, path_, options_.durable).remove_litter();
      }
      const std::size_t hash = std::hash<std::string>()(own.outline);
      return std::string(reinterpret_cast<const char*>(&hash), kHashBytes) + own.boxes;
    });
    for (std::size_t rank = 0; rank < summaries_.size(); ++rank)
      first_with_hash_.try_emplace(hash_of(rank), rank);
    outlines_ = run_round(group_, [&] {
      const bool is_first = std::cmp_equal(first_with_hash_.at(hash_of(group_.rank)), group_.rank);
      return is_first ? own.outline : "";
    });
  }

  std::string_view hash_of(std::size_t rank) const {
    return std::string_view(summaries_[rank]).substr(0, kHashBytes);
  }

  void plan() {
    std::vector<ReportView> reports;
    reports.reserve(summaries_.size());
    for (std::size_t rank = 0; rank < summaries_.size(); ++rank) {
      reports.push_back({outlines_[first_with_hash_.at(hash_of(rank))],
                         std::string_view(summaries_[rank]).substr(kHashBytes)});
    }
    plan_ = plan_sharded(reports);
  }

  /// Returns the file's seal and name.
  std::string write() const {
    try {
      const RankFile file =
          write_rank_file(store_, path_, share_of(tree_, group_.rank, plan_.manifest), options_);
      return file.seal + file.name;
    } catch (const std::filesystem::filesystem_error& error) {
      if (folder_ || error.code() != std::errc::no_such_file_or_directory) throw;
      throw RankFileError(
          concat("rank ", group_.rank, " finds no folder ", in_quotes(path_.native()),
                 "; all ranks must name the same folder, on storage that they share"),
          error.code().value());
    }
  }

  void commit(const std::vector<std::string>& files, const CommitHooks& hooks) {
    for (const std::string& file : files)
      plan_.manifest.files.push_back(
          {file.substr(kChecksumDigits), file.substr(0, kChecksumDigits)});
    try {
      folder_->commit(plan_.manifest);
    } catch (...) {
      folder_.reset();  // So that the files are gone once any rank sees the failure.
      throw;
    }
    folder_.reset();
    if (hooks.after_commit) hooks.after_commit();
  }

  Store& store_;
  const std::filesystem::path& path_;
  const Tree& tree_;
  const SaveOptions& options_;
  const Group& group_;

  std::shared_ptr<void> hold_;
  std::optional<PendingFolder> folder_;
  std::vector<std::string> summaries_;
  std::unordered_map<std::string_view, std::size_t> first_with_hash_;
  std::vector<std::string> outlines_;
  ShardedPlan plan_;
};

}  // namespace

void save_collectively(Store& store, const std::filesystem::path& folder, const Tree& tree,
                       const Tree& notes, const SaveOptions& options, const CommitHooks& hooks) {
  check_group(*options.group);
  CollectiveSave(store, folder, tree, options).run(notes, hooks);
}

void abandon_collective_save(const Group& group, const std::exception_ptr& failure) {
  run_round(group, [&]() -> std::string { std::rethrow_exception(failure); });
}

}  // namespace devferry::detail

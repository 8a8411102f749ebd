#include "serial/ranks/collective.hpp"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "serial/format/leaves.hpp"
#include "serial/io/writer.hpp"
#include "serial/ranks/folder.hpp"
#include "serial/ranks/merging.hpp"
#include "serial/ranks/outline.hpp"
#include "serial/ranks/plan.hpp"
#include "serial/ranks/rounds.hpp"

namespace devferry::detail {
namespace {

constexpr std::size_t kHashBytes = sizeof(std::size_t);

template <class Number>
std::string_view bytes_of(const Number& number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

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
      return checksum_replicas();
    });
    const std::vector<std::string> files = run_round(group_, [&] {
      compare_replicas(checksums);
      const RankFile file =
          write_rank_file(store_, path_, share_of(tree_, group_.rank, plan_.manifest), options_);
      return file.seal + file.name;
    });
    run_round(group_, [&] {
      if (folder_) commit(files, hooks);
      return "";
    });
  }

 private:
  /// Each rank sends the hash of its outline and its boxes. Then the
  /// first rank with each hash sends its outline.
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
      return concat(bytes_of(std::hash<std::string>()(own.outline)), own.boxes);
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

  /// For each array to compare, in order: a zero if this rank lacks it, and
  /// otherwise a one and its checksum.
  std::string checksum_replicas() const {
    std::vector<Array> arrays;
    std::unordered_map<std::string, std::size_t> numbers;
    for_each_leaf(tree_, [&](const std::string& name, const Tree& leaf) {
      if (leaf.get_if<Array>() == nullptr || !plan_.to_compare.contains(name)) return;
      numbers.emplace(name, arrays.size());
      arrays.push_back(leaf.get<Array>());
    });
    const std::vector<std::uint32_t> checksums = checksums_of(arrays);
    std::string message;
    for (const std::string& name : plan_.to_compare) {
      const auto found = numbers.find(name);
      message += found != numbers.end() ? concat('\1', bytes_of(checksums[found->second]))
                                        : std::string(1, '\0');
    }
    return message;
  }

  void compare_replicas(const std::vector<std::string>& messages) const {
    std::vector<std::string_view> rests(messages.begin(), messages.end());
    for (const std::string& name : plan_.to_compare) {
      std::optional<std::pair<std::size_t, std::string_view>> first;
      for (std::size_t rank = 0; rank < rests.size(); ++rank) {
        const bool has_it = rests[rank].starts_with('\1');
        const std::string_view entry =
            rests[rank].substr(0, has_it ? 1 + sizeof(std::uint32_t) : 1);
        rests[rank].remove_prefix(entry.size());
        if (!has_it) continue;
        if (!first) first.emplace(rank, entry);
        if (entry != first->second) refuse_differing(name, first->first, rank);
      }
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

#include "serial/io/folder_writer.hpp"

#include <algorithm>
#include <exception>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "serial/format/format.hpp"
#include "serial/format/leaves.hpp"
#include "serial/format/sharded_manifest.hpp"
#include "serial/io/local_store.hpp"
#include "serial/io/model_folder.hpp"
#include "serial/io/sharded_folder.hpp"
#include "serial/io/writer.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr std::string_view kPrefix = "model-";
constexpr std::string_view kSuffix = ".safetensors";

/// Variant 0 is `model-00001-of-00002.safetensors`, and 1 is `model-00001-of-00002.1.safetensors`.
std::vector<std::string> shard_names(std::size_t count, int variant) {
  std::vector<std::string> names;
  names.reserve(count);
  for (std::size_t i = 1; i <= count; ++i) {
    names.push_back(concat(kPrefix, with_digits(i, 5), "-of-", with_digits(count, 5),
                           variant > 0 ? concat('.', variant) : "", kSuffix));
  }
  return names;
}

/// Whether `name` has the form of `shard_names`, and if so, whether it is a variant other than 0.
std::optional<bool> parse_shard_name(std::string_view name) {
  NameScanner rest(name);
  if (!rest.take(kPrefix) || !rest.take_digits(5) || !rest.take("-of-") || !rest.take_digits(5))
    return std::nullopt;
  if (rest.is(kSuffix)) return false;
  return rest.take(".") && rest.take_digits(1) && rest.is(kSuffix) ? std::optional(true)
                                                                   : std::nullopt;
}

class FolderWriter {
 public:
  FolderWriter(Store& store, const fs::path& folder, bool durable)
      : store_(&store), folder_(folder), durable_(durable), hold_(store.hold_folder(folder)) {
    for (std::string& name : store.list(folder).value_or(std::vector<std::string>())) {
      present_.insert(std::move(name));
    }
    if (present_.contains(kManifestName) ||
        has_only_torch_shards({present_.begin(), present_.end()})) {
      fail<std::invalid_argument>("cannot save ", in_quotes(folder.native()),
                                  ": it holds a checkpoint of ranks; ", "choose another folder");
    }
    if (&store != &local_store()) return;
    const auto shard = std::ranges::find_if(
        present_, [](const std::string& name) { return parse_shard_name(name).has_value(); });
    local_ = local_folder_store(folder / (shard != present_.end() ? *shard : kModelName));
    store_ = local_.get();
  }

  void write_shards(std::span<PlannedFile> shards, const Progress& progress) {
    remove_litter();
    const std::vector<std::string> usual = shard_names(shards.size(), 0);
    std::vector<std::string> names = usual;
    const auto is_taken = [&](const std::string& name) { return present_.contains(name); };
    for (int variant = 1; std::ranges::any_of(names, is_taken); ++variant) {
      names = shard_names(shards.size(), variant);
    }
    write_and_commit(shards, names, progress);
    // Readers prefer this file to the index, so if it exists, its removal is the real commit.
    const bool had_model = remove_rival(kModelName);
    remove_old_shards();
    if (names != usual && move_to(usual, shards, names)) return;
    // A store makes a removal durable only along with a later commit.
    if (had_model && durable_) commit_index(shards, names);
  }

  void write_one_file(PlannedFile& file, const Progress& progress) {
    replace_file(*store_, folder_ / kModelName, file, durable_, progress);
    remove_rival(kIndexName);
    remove_old_shards();
  }

 private:
  /// Removes the file by which readers would find the old model. Returns whether there was one.
  bool remove_rival(const char* name) const {
    if (!present_.contains(name)) return false;
    if (store_->remove(folder_ / name)) return true;
    fail<Error>("cannot save ", in_quotes(folder_.native()), ": its older ", name,
                " cannot be removed");
  }

  /// The files that the index now lists. Nothing if that cannot be told.
  std::optional<Names> listed_now() const {
    try {
      const std::vector<std::string> names =
          store_->list(folder_).value_or(std::vector<std::string>());
      Names listed;
      if (std::ranges::count(names, kIndexName) == 0) return listed;
      const ShardIndex index = read_index(InputFile(*store_, folder_ / kIndexName));
      for (const auto& [tensor, file] : index.weight_map) listed.insert(file);
      for (const auto& [file, seal] : index.seals) listed.insert(file);
      return listed;
    } catch (const std::exception&) {
      return std::nullopt;
    }
  }

  /// Removes the shards that killed saves left. Those with the usual names could be a user's, so
  /// they stay until this save has been committed.
  void remove_litter() {
    const auto is_variant = [](const std::string& name) {
      return parse_shard_name(name).value_or(false);
    };
    if (std::ranges::none_of(present_, is_variant)) return;
    const std::optional<Names> listed = listed_now();
    if (!listed) return;
    std::erase_if(present_, [&](const std::string& name) {
      return is_variant(name) && !listed->contains(name) && store_->remove(folder_ / name);
    });
  }

  void remove_old_shards() const {
    for (const std::string& name : present_) {
      if (parse_shard_name(name).has_value()) store_->remove(folder_ / name);
    }
  }

  void write_and_commit(std::span<PlannedFile> shards, const std::vector<std::string>& names,
                        const Progress& progress) const {
    std::int64_t total = 0;
    for (const PlannedFile& shard : shards) total += shard.data_bytes;
    std::size_t begun = 0;
    bool may_be_committed = false;
    try {
      Meter meter(total, progress);
      for (PlannedFile& shard : shards) {
        const std::unique_ptr<Sink> sink =
            store_->create(folder_ / names[begun++], shard.size(), durable_);
        write_file(shard, *sink, meter);
        sink->commit();
      }
      meter.finish();
      may_be_committed = true;
      commit_index(shards, names);
    } catch (...) {
      // A commit can take effect and still fail, as when a server's reply is lost.
      const std::optional<Names> listed = may_be_committed ? listed_now() : Names();
      for (std::size_t i = 0; listed && i < begun; ++i) {
        if (!listed->contains(names[i])) store_->remove(folder_ / names[i]);
      }
      throw;
    }
  }

  /// Gives committed shards the names `usual`. Returns false if that is not possible.
  bool move_to(const std::vector<std::string>& usual, std::span<const PlannedFile> shards,
               const std::vector<std::string>& names) const {
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (store_->link(folder_ / names[i], folder_ / usual[i])) continue;
      while (i-- > 0) store_->remove(folder_ / usual[i]);
      return false;
    }
    try {
      commit_index(shards, usual);
    } catch (const fs::filesystem_error&) {
      return false;  // The save has been committed. Both sets of names stay, so either index holds.
    }
    for (const std::string& name : names) store_->remove(folder_ / name);
    return true;
  }

  void commit_index(std::span<const PlannedFile> shards,
                    const std::vector<std::string>& names) const {
    ShardIndex index{.weight_map = {}, .total_size = 0, .seals = {}};
    for (std::size_t i = 0; i < shards.size(); ++i) {
      *index.total_size += shards[i].data_bytes;
      if (shards[i].block_bytes > 0) index.seals[names[i]] = shards[i].seal();
      for (const PlannedTensor& tensor : shards[i].tensors) {
        if (tensor.is_named_by_leaf) index.weight_map.emplace_back(tensor.name, names[i]);
      }
    }
    PlannedFile text{.head = to_json(index)};
    replace_file(*store_, folder_ / kIndexName, text, durable_, nullptr);
  }

  Store* store_;
  std::unique_ptr<Store> local_;
  const fs::path& folder_;
  const bool durable_;
  const std::shared_ptr<void> hold_;
  Names present_;  ///< The names that were in the folder before this save.
};

}  // namespace

void replace_with_shards(Store& store, const fs::path& folder, std::span<PlannedFile> shards,
                         bool durable, const Progress& progress) {
  FolderWriter(store, folder, durable).write_shards(shards, progress);
}

void replace_with_one_file(Store& store, const fs::path& folder, PlannedFile& file, bool durable,
                           const Progress& progress) {
  FolderWriter(store, folder, durable).write_one_file(file, progress);
}

}  // namespace devferry::detail

#include "serial/io/open_files.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include "devferry/error.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/assembly.hpp"
#include "serial/io/model_folder.hpp"
#include "serial/io/sharded_folder.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

/// Opens the shards that an index lists, and presents them as one checkpoint.
class ShardSet {
 public:
  ShardSet(Store& store, const InputFile& index_file, const ShardIndex& index, bool verify)
      : folder_(store, index_file), index_file_(index_file), index_(index), verify_(verify) {}

  OpenFiles open() && {
    for (const auto& [file, seal] : index_.seals) number_of(file);
    std::vector<const StoredLeaf*> listed;
    listed.reserve(index_.weight_map.size());
    for (const auto& [name, file] : index_.weight_map) {
      const Leaves& leaves = leaves_[number_of(file)];
      const auto found = leaves.find(name);
      if (found == leaves.end()) {
        index_file_.refuse(
            concat("tensor ", in_quotes(name), " is not in its shard ", in_quotes(file)));
      }
      listed.push_back(found->second);
    }
    const auto has_tree = [](const ShardFile& shard) {
      return shard.header.whole_tree.has_value();
    };
    const auto first = std::ranges::find_if(shards_, has_tree);
    if (index_.seals.empty() && first == shards_.end()) {
      present_as_dict(listed);
    } else if (const std::string fault = find_fault(first != shards_.end()); fault.empty()) {
      present_as_tree(first->header);
    } else {
      if (verify_) index_file_.refuse(concat(fault, kIfRewritten));
      present_as_dict(listed);
    }
    for (ShardFile& shard : shards_) {
      shard.header.contents = {};
      shard.header.whole_tree.reset();
      files_.shards.push_back(std::make_shared<const ShardFile>(std::move(shard)));
    }
    return std::move(files_);
  }

 private:
  using Leaves = std::unordered_map<std::string_view, const StoredLeaf*>;

  InputFile open_file(const std::string& name) const {
    try {
      return folder_.open(name);
    } catch (const fs::filesystem_error& error) {
      if (index_.seals.empty() || error.code() != std::errc::no_such_file_or_directory) throw;
      index_file_.refuse(concat("its shard ", in_quotes(name), " is missing"));
    }
  }

  std::size_t number_of(const std::string& name) {
    const auto [known, is_new] =
        numbers_.emplace(fs::path(name).lexically_normal(), numbers_.size());
    if (!is_new) return known->second;
    shards_.push_back(open_shard(open_file(name), verify_));
    Contents& own = shards_.back().header.contents;
    files_.contents.metadata.merge(own.metadata);
    Leaves& by_name = leaves_.emplace_back();
    for (StoredLeaf& leaf : own.leaves) {
      leaf.shard = known->second;
      by_name.emplace(leaf.name, &leaf);
    }
    return known->second;
  }

  /// Says how the index and the shards differ from what one `save` wrote. Empty if they do not.
  std::string find_fault(bool has_tree) {
    for (const auto& [file, seal] : index_.seals) {
      const std::string& found = shards_[number_of(file)].header.seal;
      if (found.empty()) return concat("its shard ", in_quotes(file), " has no checksums");
      // A valid checksum of another value is no rewrite, so `verify=False` does not excuse it.
      if (found != seal)
        index_file_.refuse(
            concat("its shard ", in_quotes(file), " is not the one that was saved with it"));
    }
    std::int64_t total = 0;
    std::size_t named = 0;
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      for (const StoredTensor& tensor : shards_[i].header.tensors) {
        total += tensor.bytes.size();
        named += leaves_[i].count(tensor.name);
      }
    }
    const bool is_whole = has_tree && index_.seals.size() == shards_.size() &&
                          index_.total_size == total && index_.weight_map.size() == named;
    return is_whole ? "" : "it is damaged: it does not describe its shards";
  }

  void present_as_dict(const std::vector<const StoredLeaf*>& listed) {
    Tree::Dict dict;
    for (const StoredLeaf* leaf : listed) {
      files_.contents.leaves.emplace_back(*leaf).ordinal = dict.size();
      dict.emplace_back(leaf->name, nullptr);
    }
    files_.contents.tree = std::move(dict);
  }

  void present_as_tree(Header& first) {
    Leaves all;
    for (Leaves& leaves : leaves_) all.merge(leaves);
    Contents& contents = files_.contents;
    contents.tree = *std::move(first.whole_tree);
    contents.notes = std::move(first.contents.notes);
    std::size_t ordinal = 0;
    for_each_leaf(contents.tree, [&](const std::string& name, const Tree& /*leaf*/) {
      if (const auto found = all.find(name); found != all.end()) {
        contents.leaves.emplace_back(*found->second).ordinal = ordinal;
      }
      ++ordinal;
    });
  }

  const SiblingFiles folder_;
  const InputFile& index_file_;
  const ShardIndex& index_;
  const bool verify_;
  std::vector<ShardFile> shards_;
  OpenFiles files_;
  std::map<fs::path, std::size_t> numbers_;
  std::vector<Leaves> leaves_;  ///< One for each shard.
};

/// `file` is a shard index or a manifest.
OpenFiles open_listed(Store& store, const InputFile& file, std::string start, bool verify) {
  file.read_start(start, kSniffBytes);
  if (is_sharded_manifest(std::string_view(start).substr(0, kSniffBytes)))
    return open_sharded(store, file, read_sharded_manifest(file, std::move(start), verify), verify);
  const ShardIndex index = read_index(file, std::move(start));
  return ShardSet(store, file, index, verify).open();
}

/// A save that replaces the folder commits another index before it touches the old shards. So the
/// shards belong together if the index is still in place once they are all open.
OpenFiles open_shards(Store& store, InputFile file, std::string start, bool verify) {
  constexpr int kMaxAttempts = 16;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    try {
      OpenFiles files = open_listed(store, file, std::exchange(start, {}), verify);
      if (!file.is_replaced()) return files;
    } catch (const std::runtime_error&) {
      if (!file.is_replaced()) throw;
    }
    file = InputFile(store, file.path());
  }
  file.refuse("it keeps being replaced while its shards are opened");
}

}  // namespace

ShardFiles OpenFiles::all_files() const {
  return !shards.empty() && shards.front()->assembly ? shards.front()->assembly->open_all()
                                                     : shards;
}

OpenFiles open_files(Store& store, const fs::path& path, bool verify) {
  const std::optional<std::vector<std::string>> names = store.list(path);
  if (names && has_only_torch_shards(*names)) return open_torch_shards(store, path, *names, verify);
  InputFile file(store, names ? find_in_folder(store, path, *names) : path);
  std::string start = sniff(file);
  if (is_json(std::string_view(start).substr(0, kSniffBytes))) {
    return open_shards(store, std::move(file), std::move(start), verify);
  }
  const auto only =
      std::make_shared<ShardFile>(open_shard(std::move(file), verify, std::move(start)));
  return {{only}, std::exchange(only->header.contents, {})};
}

}  // namespace devferry::detail

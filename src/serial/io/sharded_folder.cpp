#include "serial/io/sharded_folder.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "serial/format/parsing.hpp"
#include "serial/format/tree_reader.hpp"
#include "serial/io/assembly.hpp"
#include "serial/io/model_folder.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTorchOffsetsKey = "DCP_SHARDING_INFO";

/// Stands behind the tensors of an assembly, whose bytes are elsewhere.
class NoBytes final : public Source {
 public:
  std::int64_t size() const override { return 0; }
  void read(std::int64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    fail<std::logic_error>("an assembled array was read as a file");
  }
};

[[noreturn]] void refuse_missing(const fs::path& manifest, const std::string& name) {
  refuse_file(manifest, concat("its shard ", in_quotes(name), " is missing"));
}

ShardFile open_rank_file(const SiblingFiles& folder, const fs::path& manifest,
                         const RankFile& listed, bool verify) {
  try {
    ShardFile file = open_shard(folder.open(listed.name), verify);
    // Without `verify`, a file whose header another program rewrote has no seal.
    if (file.header.seal == listed.seal || (!verify && file.header.seal.empty())) return file;
  } catch (const fs::filesystem_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory) throw;
    refuse_missing(manifest, listed.name);
  }
  refuse_file(manifest, concat("its shard ", in_quotes(listed.name),
                               " is not the one that was saved with it"));
}

/// The manifest's `splits` and `arrays` have gone into `assembly`.
OpenFiles present(const fs::path& path, const std::shared_ptr<const Assembly>& assembly,
                  ShardedManifest manifest) {
  const auto assembled = std::make_shared<const ShardFile>(
      ShardFile{InputFile(path, std::make_unique<NoBytes>()), assembly->header(), assembly});
  OpenFiles files{
      {assembled},
      {std::move(manifest.tree), {}, std::move(manifest.metadata), std::move(manifest.notes)}};

  std::unordered_map<std::string_view, StoredLeaf> leaves;
  for (std::size_t i = 0; i < assembled->header.tensors.size(); ++i) {
    leaves.emplace(assembled->header.tensors[i].name, assembly->whole_array(i));
  }
  for (const auto& [name, array] : manifest.ties)
    leaves.emplace(name, assembly->whole_array(array));

  std::vector<std::size_t> with_whole_arrays;
  with_whole_arrays.reserve(manifest.whole.size());
  for (const auto& [name, file] : manifest.whole) with_whole_arrays.push_back(file);
  assembly->open(std::move(with_whole_arrays));
  std::map<std::size_t, std::size_t> shard_of_file;
  for (const auto& [name, file] : manifest.whole) {
    const auto [shard, is_new] = shard_of_file.try_emplace(file, files.shards.size());
    if (is_new) files.shards.push_back(assembly->file(file));
    leaves.emplace(name, assembly->leaf_in(file, name)).first->second.shard = shard->second;
  }

  std::size_t ordinal = 0;
  for_each_leaf(files.contents.tree, [&](const std::string& name, const Tree& /*leaf*/) {
    if (const auto found = leaves.find(name); found != leaves.end()) {
      StoredLeaf& leaf = files.contents.leaves.emplace_back(std::move(found->second));
      leaf.ordinal = ordinal;
      leaf.name = name;
    }
    ++ordinal;
  });
  return files;
}

bool is_torch_shard_name(std::string_view name) {
  return name.starts_with("shard-") && name.find("-model-") != std::string_view::npos &&
         name.ends_with(".safetensors");
}

/// Describes PyTorch's files as a manifest would. They give each box's offset, but no array's
/// shape, so that is taken to be the smallest that holds the boxes.
class TorchShards {
 public:
  explicit TorchShards(const std::vector<ShardFile>& files) : files_(files) {
    for (std::size_t i = 0; i < files.size(); ++i) {
      files[i].file.parsing([&] { within([] { return kTorchOffsetsKey; }, [&] { add_file(i); }); });
    }
  }

  ShardedManifest describe() const {
    ShardedManifest manifest;
    Tree::Dict dict;
    for (const auto& [name, boxes] : boxes_) {
      manifest.arrays.push_back(
          {std::string(name), manifest.splits.size(), boxes.front().leaf->dtype, {}});
      manifest.splits.push_back(split_of(name, boxes));
      dict.emplace_back(std::string(name), nullptr);
    }
    manifest.tree = std::move(dict);
    manifest.metadata = files_.front().header.contents.metadata;
    std::erase_if(manifest.metadata,
                  [](const auto& item) { return item.first.starts_with("DCP_"); });
    return manifest;
  }

 private:
  struct Placed {
    std::size_t file;
    const StoredLeaf* leaf;
    Dims offset;
  };

  void add_file(std::size_t file) {
    const Header& header = files_[file].header;
    const auto text = header.contents.metadata.find(kTorchOffsetsKey);
    if (text == header.contents.metadata.end()) fail<FormatError>("it is missing");
    const JsonDocument document(text->second, kMaxNesting);
    std::unordered_map<std::string_view, Json> entries;
    document.root().for_each_member(
        [&](std::string_view name, Json entry) { entries.emplace(name, entry); });
    for (const StoredLeaf& leaf : header.contents.leaves) {
      const auto entry = entries.find(leaf.name);
      if (entry == entries.end()) fail<FormatError>("it lacks ", in_quotes(leaf.name));
      if (header.tensors[leaf.tensor].type->dtype() == nullptr) {
        fail<FormatError>(in_quotes(leaf.name), " has elements smaller than a byte");
      }
      boxes_[leaf.name].push_back({file, &leaf, read_dims(entry->second.at("saved_offsets"))});
    }
  }

  BoxSplit split_of(std::string_view name, const std::vector<Placed>& boxes) const {
    const StoredLeaf& first = *boxes.front().leaf;
    Dims shape(first.layout.rank());
    for (const auto& [file, leaf, offset] : boxes) {
      if (leaf->dtype != first.dtype || leaf->layout.rank() != shape.size() ||
          offset.size() != shape.size()) {
        fail<FormatError>("the shards of ", in_quotes(name), " disagree on its dtype or its axes");
      }
      for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        const std::int64_t extent = leaf->layout.shape()[axis];
        if (extent > 0) shape[axis] = std::max(shape[axis], checked_add(offset[axis], extent));
      }
    }
    BoxSplit split(Layout::compact(shape, first.dtype.itemsize()).shape());
    for (const auto& [file, leaf, offset] : boxes) split.add({file, offset, leaf->layout.shape()});
    const auto name_file = [&](std::size_t file) {
      return in_quotes(files_[file].file.path().filename().native());
    };
    if (const auto fault = find_hole_or_overlap(split, name_file)) {
      fail<FormatError>("a file is missing or from another save: the shards of ", in_quotes(name),
                        ' ', *fault);
    }
    return split;
  }

  const std::vector<ShardFile>& files_;
  std::map<std::string_view, std::vector<Placed>> boxes_;
};

}  // namespace

ShardedManifest read_sharded_manifest(const InputFile& file, std::string start, bool verify) {
  if (file.size() > kMaxHeaderBytes) file.refuse("a manifest has at most 100 MB");
  file.read_start(start, file.size());
  return file.parsing([&] { return parse_sharded_manifest(start, verify); });
}

OpenFiles open_sharded(Store& store, const InputFile& manifest_file, ShardedManifest manifest,
                       bool verify) {
  const fs::path& path = manifest_file.path();
  const SiblingFiles folder(store, manifest_file);
  const bool opens_all = manifest.files.size() <= kMaxOpenedAtOnce || !folder.outlives_store();
  const auto assembly = std::make_shared<const Assembly>(
      std::move(manifest.splits), std::move(manifest.arrays), manifest.files.size(),
      [folder, path, listed = manifest.files, verify](std::size_t file) {
        return open_rank_file(folder, path, listed[file], verify);
      },
      manifest_file.source().pace().depth);
  if (opens_all) {
    assembly->open_all();
  } else if (const auto names = store.list(path.has_parent_path() ? path.parent_path() : ".")) {
    const std::set<std::string_view> listed(names->begin(), names->end());
    for (std::size_t i = 0; i < manifest.files.size(); ++i) {
      // A listing can be out of date, so the attempt to open the file decides.
      if (!listed.contains(manifest.files[i].name)) assembly->open({i});
    }
  }
  return present(path, assembly, std::move(manifest));
}

bool has_only_torch_shards(const std::vector<std::string>& names) {
  return std::ranges::any_of(names, is_torch_shard_name) &&
         std::ranges::none_of(names, [](const std::string& name) {
           return name == kManifestName || name == kModelName || name == kIndexName;
         });
}

OpenFiles open_torch_shards(Store& store, const fs::path& folder, std::vector<std::string> names,
                            bool verify) {
  std::erase_if(names, [](const std::string& name) { return !is_torch_shard_name(name); });
  std::ranges::sort(names);
  const SiblingFiles siblings(store, InputFile(store, folder / names.front()));
  const auto files = std::make_shared<std::vector<ShardFile>>();
  for (const std::string& name : names) files->push_back(open_shard(siblings.open(name), verify));
  const TorchShards shards(*files);
  ShardedManifest manifest;
  within([&] { return "the folder " + in_quotes(folder.native()); },
         [&] { manifest = shards.describe(); });
  const auto assembly = std::make_shared<const Assembly>(
      std::move(manifest.splits), std::move(manifest.arrays), files->size(),
      [files](std::size_t file) { return std::move((*files)[file]); }, 1);
  assembly->open_all();
  return present(folder, assembly, std::move(manifest));
}

}  // namespace devferry::detail

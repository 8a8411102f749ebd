#include "serial/io/open_files.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/placing.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/model_folder.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

/// Reads enough to recognize a file. From a remote store, that includes most headers, which saves
/// a round trip.
std::string sniff(const InputFile& file) {
  std::string start;
  file.read_start(start, file.local() != nullptr ? kSniffBytes : 256 * kKiB);
  return start;
}

Shard open_shard(InputFile file, std::string start, bool verify) {
  const std::int64_t length = file.parsing(
      [&] { return head_length(std::string_view(start).substr(0, kSniffBytes), file.size()); });
  file.read_start(start, length);
  start.resize(length);
  Header header = file.parsing([&] { return parse_header(start, file.size(), verify); });
  file.source().confirm();
  if (!verify) header.block_bytes = 0;
  return {std::move(file), std::move(header)};
}

/// Opens the shards that an index lists, and presents them as one checkpoint.
class ShardSet {
 public:
  ShardSet(Store& store, const InputFile& index_file, const ShardIndex& index, bool verify)
      : store_(store), index_file_(index_file), index_(index), verify_(verify) {
    if (index_file.local() == nullptr) return;
    folder_ = std::make_shared<const Descriptor>(open_folder_of(index_file.path()));
    if (!*folder_) fail_on_file("cannot open the folder of", index_file.path());
  }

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
    const auto has_tree = [](const Shard& shard) { return shard.header.whole_tree.has_value(); };
    const auto first = std::ranges::find_if(files_.shards, has_tree);
    if (index_.seals.empty() && first == files_.shards.end()) {
      present_as_dict(listed);
    } else if (const std::string fault = find_fault(first != files_.shards.end()); fault.empty()) {
      present_as_tree(first->header);
    } else {
      if (verify_) index_file_.refuse(concat(fault, kIfRewritten));
      present_as_dict(listed);
    }
    for (Shard& shard : files_.shards) {
      shard.header.contents = {};
      shard.header.whole_tree.reset();
    }
    return std::move(files_);
  }

 private:
  using Leaves = std::unordered_map<std::string_view, const StoredLeaf*>;

  InputFile open_file(const std::string& name) const {
    const fs::path path = index_file_.path().parent_path() / name;
    try {
      return {path, folder_ ? std::make_unique<LocalFile>(path, folder_, name) : store_.open(path)};
    } catch (const fs::filesystem_error& error) {
      if (index_.seals.empty() || error.code() != std::errc::no_such_file_or_directory) throw;
      index_file_.refuse(concat("its shard ", in_quotes(name), " is missing"));
    }
  }

  std::size_t number_of(const std::string& name) {
    const auto [known, is_new] =
        numbers_.emplace(fs::path(name).lexically_normal(), numbers_.size());
    if (!is_new) return known->second;
    InputFile file = open_file(name);
    std::string start = sniff(file);
    files_.shards.push_back(open_shard(std::move(file), std::move(start), verify_));
    Contents& own = files_.shards.back().header.contents;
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
      const std::string& found = files_.shards[number_of(file)].header.seal;
      if (found.empty()) return concat("its shard ", in_quotes(file), " has no checksums");
      // A valid checksum of another value is no rewrite, so `verify=False` does not excuse it.
      if (found != seal)
        index_file_.refuse(
            concat("its shard ", in_quotes(file), " is not the one that was saved with it"));
    }
    std::int64_t total = 0;
    std::size_t named = 0;
    for (std::size_t i = 0; i < files_.shards.size(); ++i) {
      for (const StoredTensor& tensor : files_.shards[i].header.tensors) {
        total += tensor.bytes.size();
        named += leaves_[i].count(tensor.name);
      }
    }
    const bool is_whole = has_tree && index_.seals.size() == files_.shards.size() &&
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

  Store& store_;
  const InputFile& index_file_;
  const ShardIndex& index_;
  const bool verify_;
  std::shared_ptr<const Descriptor> folder_;  ///< Null unless the files are local.
  OpenFiles files_;
  std::map<fs::path, std::size_t> numbers_;
  std::vector<Leaves> leaves_;  ///< One for each shard.
};

/// A save that replaces the folder commits another index before it touches the old shards. So the
/// shards belong together if the index is still in place once they are all open.
OpenFiles open_shards(Store& store, InputFile file, std::string start, bool verify) {
  constexpr int kMaxAttempts = 16;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    try {
      const ShardIndex index = read_index(file, std::exchange(start, {}));
      OpenFiles files = ShardSet(store, file, index, verify).open();
      if (!file.is_replaced()) return files;
    } catch (const std::runtime_error&) {
      if (!file.is_replaced()) throw;
    }
    file = InputFile(store, file.path());
  }
  file.refuse("it keeps being replaced while its shards are opened");
}

}  // namespace

ByteRange Shard::whole_blocks(std::size_t tensor, ByteRange wanted) const {
  const std::int64_t block = header.block_bytes;
  if (block == 0) return wanted;
  return {wanted.begin / block * block,
          std::min(round_up(wanted.end, block), header.tensors[tensor].bytes.size())};
}

void Shard::verify(std::size_t tensor, std::int64_t begin, std::span<const std::byte> bytes) const {
  const std::int64_t block = header.block_bytes;
  if (block == 0) return;
  const StoredTensor& stored = header.tensors[tensor];
  for (; !bytes.empty(); begin += block) {
    const std::int64_t nbytes = std::min(block, std::ssize(bytes));
    std::array<char, kChecksumDigits> digits{};
    write_checksum(crc32c(bytes.first(nbytes)), digits.data());
    const std::size_t at = (stored.first_block + (begin / block)) * kChecksumDigits;
    if (!std::equal(digits.begin(), digits.end(), header.checksums.data() + at)) {
      file.refuse(concat("tensor ", in_quotes(stored.name), " is damaged: its bytes ", begin,
                         " to ", begin + nbytes, " do not match their checksum"));
    }
    bytes = bytes.subspan(nbytes);
  }
}

Buffer Shard::allocate(std::size_t tensor, std::int64_t nbytes, const Placement& placement,
                       const std::function<void(const std::string&)>& warn) const {
  if (header.places.empty()) return Buffer(nbytes, placement);
  Restored restored =
      allocate_saved(nbytes, 0, placement, header.places[header.tensors[tensor].place]);
  if (restored.warning && warn) warn(*restored.warning);
  return std::move(restored.buffer);
}

OpenFiles open_files(Store& store, const fs::path& path, bool verify) {
  const std::optional<std::vector<std::string>> names = store.list(path);
  InputFile file(store, names ? find_in_folder(store, path, *names) : path);
  std::string start = sniff(file);
  if (is_json(std::string_view(start).substr(0, kSniffBytes))) {
    return open_shards(store, std::move(file), std::move(start), verify);
  }
  OpenFiles files;
  files.shards.push_back(open_shard(std::move(file), std::move(start), verify));
  files.contents = std::exchange(files.shards.front().header.contents, {});
  return files;
}

}  // namespace devferry::detail

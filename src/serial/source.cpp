#include "serial/source.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/placing.hpp"
#include "serial/chunks.hpp"
#include "serial/leaves.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

/// The one index in `folder`, else its one safetensors file. Of several, the usual name wins.
fs::path find_in_folder(const fs::path& folder) {
  for (const std::string suffix : {".safetensors.index.json", ".safetensors"}) {
    if (fs::path usual = folder / ("model" + suffix); fs::exists(usual)) return usual;
    std::vector<fs::path> found;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (entry.path().native().ends_with(suffix)) found.push_back(entry.path());
    }
    if (found.size() == 1) return found.front();
    if (found.size() > 1) {
      fail<FormatError>("cannot read ", in_quotes(folder.native()), ": the folder has ",
                        found.size(), " files named *", suffix, "; name the one that you mean");
    }
  }
  fail<FormatError>("cannot read ", in_quotes(folder.native()),
                    ": the folder has no *.safetensors.index.json or *.safetensors file");
}

/// Adds the file's name to what a parser has to say.
template <class Parse>
auto parsing(const InputFile& file, const Parse& parse) {
  try {
    return parse();
  } catch (const FormatError& error) {
    file.refuse(error.what());
  }
}

Shard open_shard(InputFile file) {
  const std::string start = file.read_start(kSniffBytes);
  const std::string head =
      file.read_start(parsing(file, [&] { return head_length(start, file.size()); }));
  Header header = parsing(file, [&] { return parse_header(head, file.size()); });
  return {std::move(file), std::move(header)};
}

Source open_shards(const InputFile& index) {
  if (index.size() > kMaxHeaderBytes) index.refuse("a shard index has at most 100 MB");
  const std::string text = index.read_start(index.size());
  Source source;
  std::map<fs::path, std::size_t> numbers;
  std::vector<std::unordered_map<std::string_view, const StoredLeaf*>> leaves;
  Tree::Dict dict;
  for (const auto& [name, file] : parsing(index, [&] { return parse_shard_index(text); })) {
    const auto [known, is_new] = numbers.emplace(fs::path(file).lexically_normal(), numbers.size());
    const std::size_t shard = known->second;
    if (is_new) {
      source.shards.push_back(open_shard(InputFile(index.path().parent_path() / file)));
      Contents& own = source.shards.back().header.contents;
      source.contents.metadata.merge(own.metadata);
      auto& by_name = leaves.emplace_back();
      for (const StoredLeaf& leaf : own.leaves) by_name.emplace(leaf.name, &leaf);
    }
    const auto found = leaves[shard].find(name);
    if (found == leaves[shard].end()) {
      index.refuse(concat("tensor ", in_quotes(name), " is not in its shard ", in_quotes(file)));
    }
    StoredLeaf& leaf = source.contents.leaves.emplace_back(*found->second);
    leaf.shard = shard;
    leaf.ordinal = dict.size();
    dict.emplace_back(name, nullptr);
  }
  for (Shard& shard : source.shards) shard.header.contents = {};
  source.contents.tree = std::move(dict);
  return source;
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

void Shard::read(std::size_t tensor, ByteRange blocks, std::byte* out) const {
  // In steps, so that each is verified while it is still in the cache.
  const std::int64_t step = std::max(header.block_bytes, 256 * kKiB);
  for (std::int64_t begin = blocks.begin; begin < blocks.end; begin += step) {
    const std::span part(out + (begin - blocks.begin), std::min(step, blocks.end - begin));
    file.read(header.tensors[tensor].bytes.begin + begin, part);
    verify(tensor, begin, part);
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

void Shard::check_whole_bytes(const StoredLeaf& leaf) const {
  if (leaf.role != StoredLeaf::Role::SubByte) return;
  const TensorType& type = *header.tensors[leaf.tensor].type;
  file.refuse(concat("tensor ", in_quotes(leaf.name), " has dtype ", type.code, ", of ", type.bits,
                     " bits, but an array's elements are whole bytes; `open` can read the others"));
}

Source open_source(const fs::path& path) {
  check_path(path);
  std::error_code ignored;
  InputFile file(fs::is_directory(path, ignored) ? find_in_folder(path) : path);
  if (is_json(file.read_start(kSniffBytes))) return open_shards(file);
  Source source;
  source.shards.push_back(open_shard(std::move(file)));
  source.contents = std::exchange(source.shards.front().header.contents, {});
  return source;
}

void verify(const Source& source, const Progress& progress) {
  std::int64_t total = 0;
  for (const Shard& shard : source.shards) {
    for (const StoredTensor& tensor : shard.header.tensors) total += tensor.bytes.size();
  }
  ChunkRunner runner(total, progress);
  for (const Shard& shard : source.shards) {
    const Chunker::Work work = [&](const Chunk& chunk, Scratch& scratch) {
      for (const auto& [tensor, bytes] : chunk.segments) {
        shard.read(tensor, bytes, scratch.reserve(bytes.size()));
      }
    };
    Chunker chunker(runner, work);
    for (std::size_t i = 0; i < shard.header.tensors.size(); ++i) {
      chunker.add(i, shard.header.tensors[i].bytes, true);
    }
    chunker.flush();
    runner.finish();
  }
  runner.report();
}

}  // namespace devferry::detail

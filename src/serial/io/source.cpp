#include "serial/io/source.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/placing.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/chunks.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

/// Adds the file's name to a parser's errors.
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

std::vector<std::pair<std::string, std::string>> read_index(const InputFile& index) {
  if (index.size() > kMaxHeaderBytes) index.refuse("a shard index has at most 100 MB");
  const std::string text = index.read_start(index.size());
  return parsing(index, [&] { return parse_shard_index(text); });
}

template <class... Pieces>
[[noreturn]] void refuse_folder(const fs::path& folder, const Pieces&... reason) {
  fail<FormatError>("cannot read ", in_quotes(folder.native()), ": the folder has ", reason...);
}

/// The file "model" + `suffix` if it exists, else all that end in `suffix`. Hidden files do not
/// count, since macOS leaves a `._NAME` beside whatever it copies.
std::vector<std::string> candidates(const fs::path& folder, const std::string& suffix) {
  if (fs::exists(folder / ("model" + suffix))) return {"model" + suffix};
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename();
    if (name.ends_with(suffix) && !name.starts_with('.')) names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  return names;
}

/// Whether `name` is that of a shard, such as `model-00001-of-00002.safetensors`.
bool is_shard_name(std::string_view name) {
  constexpr std::string_view kOf = "-of-";
  constexpr std::string_view kDigits = "0123456789";
  const std::size_t at = name.rfind(kOf);
  if (at == std::string_view::npos) return false;
  std::string_view number = name.substr(0, at);
  number.remove_prefix(number.find_last_not_of(kDigits) + 1);
  std::string_view total = name.substr(at + kOf.size());
  total = total.substr(0, total.find_first_not_of(kDigits));
  const auto is_one = [](std::string_view text) {
    return text.find_first_not_of('0') == text.size() - 1 && text.back() == '1';
  };
  return !number.empty() && !total.empty() && !(is_one(number) && is_one(total));
}

/// Refuses a folder that holds a model both as one file and as shards. Saving one form over the
/// other leaves both, and nothing tells which is current.
void check_unambiguous(const fs::path& folder, const std::string& index) {
  for (const fs::path& rival : {fs::path(index).stem().stem(), fs::path("model.safetensors")}) {
    if (!fs::exists(folder / rival)) continue;
    const auto is_rival = [&](const auto& entry) {
      return fs::path(entry.second).lexically_normal() == rival;
    };
    if (std::ranges::none_of(read_index(InputFile(folder / index)), is_rival)) {
      refuse_folder(folder, "both ", in_quotes(rival.native()), " and ", in_quotes(index),
                    ", which does not list it; name the one that you mean");
    }
  }
}

/// The shard index in `folder`, else its safetensors file. If there are several, "model" wins.
fs::path find_in_folder(const fs::path& folder) {
  std::string suffix = ".safetensors.index.json";
  std::vector<std::string> found = candidates(folder, suffix);
  if (found.size() == 1) check_unambiguous(folder, found.front());
  if (found.empty()) {
    suffix = ".safetensors";
    found = candidates(folder, suffix);
    if (const auto shard = std::ranges::find_if(found, is_shard_name); shard != found.end()) {
      refuse_folder(folder, "the shard ", in_quotes(*shard), " but no *.safetensors.index.json; ",
                    "fetch the index, or name the one file that you mean");
    }
  }
  if (found.empty()) refuse_folder(folder, "no *.safetensors.index.json or *.safetensors file");
  if (found.size() > 1) {
    refuse_folder(folder, found.size(), " files named *", suffix, "; name the one that you mean");
  }
  return folder / found.front();
}

Source open_shards(const InputFile& index) {
  const auto folder = std::make_shared<const Descriptor>(open_folder_of(index.path()));
  if (!*folder) fail_on_file("cannot open the folder of", index.path());
  Source source;
  std::map<fs::path, std::size_t> numbers;
  std::vector<std::unordered_map<std::string_view, const StoredLeaf*>> leaves;
  Tree::Dict dict;
  for (const auto& [name, file] : read_index(index)) {
    const auto [known, is_new] = numbers.emplace(fs::path(file).lexically_normal(), numbers.size());
    const std::size_t shard = known->second;
    if (is_new) {
      source.shards.push_back(open_shard({index.path().parent_path() / file, folder, file}));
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
  // Read in steps, so that each is verified while it is still in the cache.
  const std::int64_t step = std::max(header.block_bytes, 256 * kKiB);
  file.read(header.tensors[tensor].bytes.begin + blocks.begin, std::span(out, blocks.size()), step,
            [&](std::int64_t done, std::span<const std::byte> part) {
              verify(tensor, blocks.begin + done, part);
            });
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
  const StandardType& type = *header.tensors[leaf.tensor].type;
  file.refuse(concat("tensor ", in_quotes(leaf.name), " has dtype ", type.safetensors_code, ", of ",
                     type.bits,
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
    Chunker chunker(runner, work, shard.header.block_bytes);
    for (std::size_t i = 0; i < shard.header.tensors.size(); ++i) {
      chunker.add(i, shard.header.tensors[i].bytes, true);
    }
    chunker.flush();
    runner.finish();
  }
  runner.report();
}

}  // namespace devferry::detail

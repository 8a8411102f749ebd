#include "serial/format/header.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "devferry/error.hpp"
#include "serial/format/json.hpp"
#include "serial/format/leaves.hpp"
#include "serial/format/manifest.hpp"
#include "serial/format/parsing.hpp"
#include "serial/format/tree_reader.hpp"

namespace devferry::detail {
namespace {

std::uint64_t stated_length(std::string_view start) {
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  return length;
}

/// True for text that is all whitespace too, since the `{` may come after the end of `text`.
bool may_start_object(std::string_view text) {
  const std::size_t first = text.find_first_not_of(kWhitespace);
  return first == std::string_view::npos || text[first] == '{';
}

bool looks_like_safetensors(std::string_view start) {
  return start.size() >= kLengthBytes && stated_length(start) <= kMaxHeaderBytes &&
         may_start_object(start.substr(kLengthBytes));
}

bool is_text(std::string_view start) {
  return std::ranges::none_of(start, [](char letter) {
    return static_cast<unsigned char>(letter) < 0x20 &&
           kWhitespace.find(letter) == kWhitespace.npos;
  });
}

/// Names the kind of file, if it is one that people mistake for a checkpoint. Otherwise empty.
std::string_view recognize(std::string_view start) {
  const auto has = [&](std::string_view text) { return start.find(text) != start.npos; };
  if (start.starts_with("version https://git-lfs")) {
    return "a Git LFS pointer, not the file that it stands for; fetch that with `git lfs pull`";
  }
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) {
    if (has("data.pkl")) return "a PyTorch .pt file (a zip of pickles); use torch.load";
    if (has(".npy")) return "a NumPy .npz archive; use numpy.load";
    return "a zip archive, such as a PyTorch .pt or NumPy .npz file";
  }
  if (start.starts_with("\x93NUMPY")) return "a NumPy .npy file; use numpy.load";
  if (start.starts_with("\x89HDF")) return "an HDF5 file";
  if (start.starts_with("GGUF")) return "a GGUF file";
  if (start.starts_with("<!") || start.starts_with("<html")) return "a web page";
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    return "UTF-16 text; if it is a shard index, save it as UTF-8";
  }
  if (start.size() >= 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
    return "a pickle, such as an old PyTorch .pt file, and devferry never unpickles files";
  }
  return {};
}

/// Checks the version and checksum of a header that devferry wrote. Returns false for a header from
/// another program, and without `verify` for one that fails its checksum.
bool check_seal(std::string_view head, bool verify) {
  std::string_view rest = head.substr(kLengthBytes);
  if (!rest.starts_with(kBeforeVersion)) return false;
  rest.remove_prefix(kBeforeVersion.size());
  if (const std::string_view version = rest.substr(0, rest.find('"')); version != kVersion) {
    fail<FormatError>("it has format version ", in_quotes(version.substr(0, 20)),
                      ", but this devferry reads version ", kVersion,
                      ": it is damaged or from a newer devferry, so try upgrading");
  }
  std::array<char, kChecksumDigits> digits{};
  const bool is_whole = head.size() >= kChecksumAt + kChecksumDigits;
  if (is_whole) write_checksum(header_checksum(head), digits.data());
  if (!is_whole || !head.substr(kChecksumAt).starts_with({digits.data(), digits.size()})) {
    if (!verify) return false;
    fail<FormatError>("its header is damaged: it does not match its checksum", kIfRewritten);
  }
  return true;
}

StoredTensor read_tensor(std::string_view name, Json entry, std::int64_t data_start) {
  const std::string_view code = entry.at("dtype").string();
  StoredTensor tensor{std::string(name), find_tensor_type(code), read_dims(entry.at("shape"))};
  if (tensor.type == nullptr) fail<FormatError>("its dtype ", in_quotes(code), " is unknown");
  const auto [begin, end] = entry.at("data_offsets").items<2>();
  if (begin.integer() < 0 || end.integer() < begin.integer()) {
    fail<FormatError>("its offsets ", begin.integer(), " and ", end.integer(), " are no range");
  }
  tensor.bytes = {checked_add(data_start, begin.integer()), checked_add(data_start, end.integer())};

  std::int64_t bits = tensor.type->bits;
  for (const std::int64_t extent : tensor.shape) {
    if (extent < 0) fail<FormatError>("its shape ", tensor.shape, " has a negative extent");
    bits = checked_mul(bits, extent);
  }
  if (bits % 8 != 0 || bits / 8 != tensor.bytes.size()) {
    fail<FormatError>("it has ", tensor.bytes.size(), " bytes, which does not fit shape ",
                      tensor.shape, " of ", code);
  }
  return tensor;
}

void check_coverage(const std::vector<StoredTensor>& tensors, std::int64_t data_start,
                    std::int64_t file_size) {
  std::vector<const StoredTensor*> order;
  order.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors) order.push_back(&tensor);
  const auto position = [](const StoredTensor* t) {
    return std::pair(t->bytes.begin, t->bytes.end);
  };
  if (!std::ranges::is_sorted(order, {}, position)) std::ranges::sort(order, {}, position);

  std::int64_t covered = data_start;
  for (const StoredTensor* tensor : order) {
    if (tensor->bytes.begin != covered) {
      fail<FormatError>("tensor ", in_quotes(tensor->name),
                        tensor->bytes.begin < covered ? " overlaps another" : " follows a gap");
    }
    covered = tensor->bytes.end;
    if (covered > file_size) {
      fail<FormatError>("it is truncated: tensor ", in_quotes(tensor->name), " ends at byte ",
                        covered, ", but the file has ", file_size);
    }
  }
  if (covered < file_size) {
    fail<FormatError>("it has ", file_size - covered, " bytes after its last tensor");
  }
}

/// Presents the tensors of another program's file as a dict by name.
void list_tensors(Header& header) {
  Tree::Dict dict;
  dict.reserve(header.tensors.size());
  header.contents.leaves.reserve(header.tensors.size());
  for (std::size_t i = 0; i < header.tensors.size(); ++i) {
    const std::string& name = header.tensors[i].name;
    within([&] { return "tensor " + in_quotes(name); },
           [&] { header.contents.leaves.push_back(whole_tensor(header, i, i)); });
    header.contents.leaves.back().name = name;
    dict.emplace_back(name, nullptr);
  }
  header.contents.tree = std::move(dict);
}

}  // namespace

std::int64_t head_length(std::string_view start, std::int64_t file_size) {
  if (file_size == 0) fail<FormatError>("it is empty");
  if (!looks_like_safetensors(start)) {
    const bool has_header =
        start.size() > kLengthBytes && start[kLengthBytes] == '{' && !is_text(start);
    const std::string_view known = recognize(start);
    if (!known.empty() && !has_header) fail<FormatError>("it is ", known);
    if (start.size() < kLengthBytes) {
      fail<FormatError>("it is truncated, or no safetensors file: it has ", file_size, " bytes");
    }
    if (is_text(start)) {
      fail<FormatError>("it is text, so no safetensors file, and a shard index starts with '{'");
    }
    if (!has_header) fail<FormatError>("it is damaged, or no safetensors file");
    fail<FormatError>("its header claims ", stated_length(start),
                      " bytes, above the limit of 100 MB");
  }
  const std::int64_t length = kLengthBytes + static_cast<std::int64_t>(stated_length(start));
  if (length > file_size) {
    fail<FormatError>("it is truncated or damaged: its header ends at byte ", length,
                      ", but the file has ", file_size);
  }
  return length;
}

Header parse_header(std::string_view head, std::int64_t file_size, bool verify) {
  if (head_length(head, file_size) != std::ssize(head)) {
    fail<FormatError>("it changed while its header was being read");
  }
  const bool is_sealed = check_seal(head, verify);
  const JsonDocument document = parse_document(head.substr(kLengthBytes), "its header");

  Header header;
  std::optional<Json> metadata;
  within([] { return "its header"; },
         [&] { header.tensors.reserve(count_distinct(document.root())); });
  document.root().for_each_member([&](std::string_view name, Json entry) {
    if (name == kMetadataKey) {
      if (entry.kind() != JsonKind::Null) metadata = entry;
      return;
    }
    within([&] { return "tensor " + in_quotes(name); },
           [&] { header.tensors.push_back(read_tensor(name, entry, std::ssize(head))); });
  });
  check_coverage(header.tensors, std::ssize(head), file_size);

  bool has_added_format = false;
  const auto read_metadata = [&](std::string_view key, Json value) {
    if (!key.starts_with(kReservedPrefix)) {
      header.contents.metadata.insert_or_assign(std::string(key), std::string(value.string()));
    } else if (!is_sealed && verify) {
      // Several keys mark the file as devferry's, so one damaged byte cannot make it pass for
      // another program's file and skip the checksums.
      fail<FormatError>("this is a devferry checkpoint whose header is damaged, or was rewritten",
                        kIfRewritten);
    } else if (key == kAddedFormatKey) {
      has_added_format = true;
    }
  };
  within([] { return "its metadata"; },
         [&] {
           if (metadata) metadata->for_each_member(read_metadata);
           if (has_added_format) header.contents.metadata.erase("format");
           if (!is_sealed) return;
           header.seal = head.substr(kChecksumAt, kChecksumDigits);
           header.checksums = metadata->at(kBlocksKey).string();
           read_manifest(metadata->at(kManifestKey).string(), header);
         });
  if (!is_sealed) list_tensors(header);
  return header;
}

}  // namespace devferry::detail

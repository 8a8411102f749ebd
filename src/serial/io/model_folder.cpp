#include "serial/io/model_folder.hpp"

#include <algorithm>
#include <utility>

#include "serial/format/format.hpp"
#include "serial/format/leaves.hpp"
#include "serial/format/sharded_manifest.hpp"
#include "support/random.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kTokenDigits = 12;

template <class... Pieces>
[[noreturn]] void refuse_folder(const fs::path& folder, const Pieces&... reason) {
  fail<FormatError>("cannot read ", in_quotes(folder.native()), ": the folder has ", reason...);
}

/// The file "model" + `suffix` if it exists, else all that end in `suffix`. Hidden files do not
/// count, since macOS leaves a `._NAME` beside whatever it copies.
std::vector<std::string> candidates(std::vector<std::string> names, const std::string& suffix) {
  if (std::ranges::binary_search(names, "model" + suffix)) return {"model" + suffix};
  std::erase_if(names, [&](const std::string& name) {
    return !name.ends_with(suffix) || name.starts_with('.');
  });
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

/// Chooses between an index and a model in one file beside it. Saving one form over the other can
/// leave both, and then nothing tells which is current. The exception is an index of devferry's,
/// which removes `model.safetensors` last: if that exists, the save failed or the file is newer.
std::string choose(Store& store, const fs::path& folder, const std::vector<std::string>& names,
                   const std::string& index_name) {
  for (const fs::path& rival : {fs::path(index_name).stem().stem(), fs::path(kModelName)}) {
    if (!std::ranges::binary_search(names, rival.native())) continue;
    const ShardIndex index = read_index(InputFile(store, folder / index_name));
    if (index.is_own && index_name == kIndexName) return rival;
    const auto is_rival = [&](const auto& entry) {
      return fs::path(entry.second).lexically_normal() == rival;
    };
    if (std::ranges::none_of(index.weight_map, is_rival)) {
      refuse_folder(folder, "both ", in_quotes(rival.native()), " and ", in_quotes(index_name),
                    ", which does not list it; name the one that you mean");
    }
  }
  return index_name;
}

}  // namespace

ShardIndex read_index(const InputFile& file, std::string start) {
  if (file.size() > kMaxHeaderBytes) file.refuse("a shard index has at most 100 MB");
  file.read_start(start, file.size());
  return file.parsing([&] { return parse_shard_index(start); });
}

std::string with_digits(std::uint64_t number, std::size_t least) {
  const std::string digits = std::to_string(number);
  return std::string(least - std::min(digits.size(), least), '0') + digits;
}

std::string new_rank_file_name(std::size_t rank, std::size_t ranks) {
  std::string token(kTokenDigits / 2, '\0');
  for (char& byte : token) byte = static_cast<char>(random_number());
  return concat("rank-", with_digits(rank, 5), "-of-", with_digits(ranks, 5), '.', to_hex(token),
                ".safetensors");
}

bool is_rank_file_name(std::string_view name) {
  NameScanner rest(name);
  return rest.take("rank-") && rest.take_digits(5) && rest.take("-of-") && rest.take_digits(5) &&
         rest.take(".") && rest.take_digits(kTokenDigits, "0123456789abcdef") &&
         rest.is(".safetensors");
}

fs::path find_in_folder(Store& store, const fs::path& folder, std::vector<std::string> names) {
  std::ranges::sort(names);
  const bool has_torch_metadata = std::ranges::binary_search(names, kTorchMetadataName);
  if (std::ranges::binary_search(names, kManifestName)) {
    if (!has_torch_metadata) return folder / kManifestName;
    refuse_folder(folder, "both ", kManifestName, " and PyTorch's ", kTorchMetadataName,
                  ", which may be newer; name the former if you mean it");
  }
  std::string suffix = ".safetensors.index.json";
  std::vector<std::string> found = candidates(names, suffix);
  if (found.size() == 1) return folder / choose(store, folder, names, found.front());
  if (found.empty()) {
    suffix = ".safetensors";
    found = candidates(names, suffix);
    if (std::ranges::any_of(found, is_rank_file_name)) {
      refuse_folder(folder, "files of ranks but no ", kManifestName,
                    ", so its save did not finish");
    }
    if (const auto shard = std::ranges::find_if(found, is_shard_name); shard != found.end()) {
      refuse_folder(folder, "the shard ", in_quotes(*shard), " but no *.safetensors.index.json; ",
                    "fetch the index, or name the one file that you mean");
    }
  }
  if (found.empty()) {
    const auto is_step = [](const std::string& name) { return name.starts_with("step-"); };
    const char* hint = std::ranges::any_of(names, is_step) ? "; name one of its steps" : "";
    if (has_torch_metadata)
      hint = "; it is in the format that only torch.distributed.checkpoint reads";
    refuse_folder(folder, "no *.safetensors.index.json or *.safetensors file", hint);
  }
  if (found.size() > 1) {
    refuse_folder(folder, found.size(), " files named *", suffix, "; name the one that you mean");
  }
  return folder / found.front();
}

}  // namespace devferry::detail

#include "serial/ranks/folder.hpp"

#include <algorithm>
#include <exception>
#include <set>
#include <stdexcept>
#include <utility>

#include "serial/format/leaves.hpp"
#include "serial/io/atomic_file.hpp"
#include "serial/io/local_store.hpp"
#include "serial/io/model_folder.hpp"
#include "serial/io/sharded_folder.hpp"
#include "serial/io/writer.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string, std::less<>>;

Names files_of(const ShardedManifest& manifest) {
  Names names;
  for (const RankFile& file : manifest.files) names.insert(file.name);
  return names;
}

std::vector<std::string> names_in(Store& store, const fs::path& folder) {
  return store.list(folder).value_or(std::vector<std::string>());
}

/// Whether `name` is that of a rank's file or a manifest on its way to a URL. The Python package
/// writes those as ".devferry-", 16 digits, a dash, their own name and ".tmp".
bool is_unfinished_upload(std::string_view name) {
  NameScanner rest(name);
  return rest.take(".devferry-") && rest.take_digits(16, "0123456789abcdef") && rest.take("-") &&
         (rest.take("rank-") || rest.take(kManifestName)) && name.ends_with(".tmp");
}

/// Removes the files of ranks that are not in `kept`, and what killed saves had begun to write.
void remove_others(Store& store, const fs::path& folder, const std::vector<std::string>& names,
                   const Names& kept) {
  for (const std::string& name : names) {
    if (kept.contains(name)) continue;
    if (is_rank_file_name(name) || is_unfinished_upload(name)) {
      store.remove(folder / name);
    } else if (&store == &local_store()) {
      remove_if_abandoned(folder / name);
    }
  }
}

bool exists(Store& store, const fs::path& file) {
  try {
    store.open(file);
    return true;
  } catch (const fs::filesystem_error& error) {
    if (error.code() == std::errc::no_such_file_or_directory ||
        error.code() == std::errc::not_a_directory)
      return false;
    throw;
  }
}

}  // namespace

PendingFolder::PendingFolder(Store& store, fs::path folder, bool durable)
    : store_(store),
      folder_(std::move(folder)),
      durable_(durable),
      hold_(store.hold_folder(folder_)) {
  const std::vector<std::string> present = names_in(store_, folder_);
  for (const char* rival : {kModelName, kIndexName, kTorchMetadataName}) {
    if (std::ranges::count(present, rival) == 0) continue;
    fail<std::invalid_argument>(
        "cannot save ", in_quotes(folder_.native()), ": it holds ", rival,
        ", which other programs would go on reading; choose another folder");
  }
}

PendingFolder::~PendingFolder() {
  if (is_committed_) return;
  try {
    // A commit can take effect and still fail, as when a server's reply is lost.
    remove_litter();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save removes them.
  }
}

void PendingFolder::remove_litter() const {
  const std::vector<std::string> names = names_in(store_, folder_);
  if (names.empty()) return;
  Names listed;
  try {
    if (is_committed(store_, folder_))
      listed =
          files_of(read_sharded_manifest(InputFile(store_, folder_ / kManifestName), {}, true));
  } catch (const FormatError&) {
    return;  // A newer devferry may be able to read it, so its files stay until it is replaced.
  }
  remove_others(store_, folder_, names, listed);
}

void PendingFolder::commit(const ShardedManifest& manifest) {
  const std::vector<std::string> names = names_in(store_, folder_);
  const Names present(names.begin(), names.end());
  for (const RankFile& file : manifest.files) {
    // A listing can be out of date on a network file system.
    if (present.contains(file.name) || exists(store_, folder_ / file.name)) continue;
    fail<std::invalid_argument>("cannot save ", in_quotes(folder_.native()), ": ",
                                in_quotes(file.name), " was written but is not there; ",
                                "all ranks must name the same folder, on storage that they share");
  }
  PlannedFile text{.head = to_json(manifest)};
  replace_file(store_, folder_ / kManifestName, text, durable_, nullptr);
  is_committed_ = true;
  const Names listed = files_of(manifest);
  for (const std::string& name : names) {
    if (is_rank_file_name(name) && !listed.contains(name)) store_.remove(folder_ / name);
  }
}

RankFile write_rank_file(Store& store, const fs::path& folder, const Tree& share,
                         const SaveOptions& options) {
  std::string name = new_rank_file_name(options.group->rank, options.group->size);
  PlannedFile plan = plan_file(share, options.metadata);
  replace_file(store, folder / name, plan, options.durable, options.progress);
  return {std::move(name), plan.seal()};
}

bool is_committed(Store& store, const fs::path& folder) {
  return exists(store, folder / kManifestName);
}

void remove_sharded(Store& store, const fs::path& folder) {
  const std::optional<std::vector<std::string>> names = store.list(folder);
  // The manifest goes first, so that what is left at any moment is either whole or not listed.
  if (!names || !store.remove(folder / kManifestName)) return;
  remove_others(store, folder, *names, {});
  store.remove_folder(folder);
}

}  // namespace devferry::detail

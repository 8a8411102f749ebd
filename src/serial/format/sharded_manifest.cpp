#include "serial/format/sharded_manifest.hpp"

#include <stdexcept>
#include <unordered_map>

#include "serial/format/format.hpp"
#include "serial/format/parsing.hpp"
#include "serial/format/tree_reader.hpp"
#include "serial/format/tree_writer.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {
namespace {

/// A manifest starts with these three strings, followed by the checksum of all that comes after it.
constexpr std::string_view kBeforeManifestVersion = R"({"devferry.sharded":")";
constexpr std::string_view kManifestVersion = "1";
constexpr std::string_view kBeforeManifestChecksum = R"(","crc32c":")";
constexpr std::size_t kManifestChecksumAt =
    kBeforeManifestVersion.size() + kManifestVersion.size() + kBeforeManifestChecksum.size();

std::string checksum_of(std::string_view text) {
  std::string digits(kChecksumDigits, '0');
  write_checksum(crc32c(text.substr(std::min(text.size(), kManifestChecksumAt + kChecksumDigits))),
                 digits.data());
  return digits;
}

RankFile read_file(Json json) {
  const auto [name, seal] = json.items<2>();
  if (name.string().empty() || name.string().starts_with('.') ||
      name.string().find_first_of(std::string_view("/\0", 2)) != std::string_view::npos) {
    fail<FormatError>(in_quotes(name.string()), " is not the name of a file in its folder");
  }
  return {std::string(name.string()), std::string(seal.string())};
}

BoxSplit read_split(Json json, const std::vector<RankFile>& files) {
  const auto [shape, boxes] = json.items<2>();
  BoxSplit split(read_dims(shape));
  boxes.for_each_item([&](Json box) {
    const auto [file, offset, extents] = box.items<3>();
    split.add({file.index(files.size()), read_dims(offset), read_dims(extents)});
  });
  const auto name_file = [&](std::size_t file) { return in_quotes(files[file].name); };
  if (const auto fault = find_hole_or_overlap(split, name_file)) {
    fail<FormatError>("the shards of an array ", *fault);
  }
  return split;
}

SplitArray read_array(Json json, const TreeReader& reader, const std::vector<BoxSplit>& splits) {
  const auto [name, split, dtype, device, kind, order] = json.items<6>();
  SplitArray array{std::string(name.string()),
                   split.index(splits.size()),
                   reader.dtype(dtype),
                   {read_spec(device), read_spec(kind)},
                   read_axis_order(order)};
  const Layout whole = Layout::compact(splits[array.split].shape(), array.dtype.itemsize());
  if (!array.axis_order.empty() && array.axis_order.size() != whole.rank()) {
    fail<FormatError>("the order of axes of ", in_quotes(array.name), " does not fit its shape");
  }
  return array;
}

std::vector<NumberedName> read_numbered(Json object, std::size_t limit) {
  std::vector<NumberedName> names;
  object.for_each_member(
      [&](std::string_view name, Json number) { names.emplace_back(name, number.index(limit)); });
  return names;
}

ShardedManifest read_fields(Json root) {
  ShardedManifest manifest;
  const TreeReader reader(root.at("dtypes"));
  root.at("files").for_each_item([&](Json file) { manifest.files.push_back(read_file(file)); });
  root.at("splits").for_each_item(
      [&](Json split) { manifest.splits.push_back(read_split(split, manifest.files)); });
  root.at("arrays").for_each_item(
      [&](Json array) { manifest.arrays.push_back(read_array(array, reader, manifest.splits)); });
  manifest.ties = read_numbered(root.at("ties"), manifest.arrays.size());
  manifest.whole = read_numbered(root.at("whole"), manifest.files.size());
  manifest.tree = reader.read_values(root.at("tree"));
  manifest.notes = reader.read_values(root.at("python"));
  root.at("metadata").for_each_member([&](std::string_view key, Json value) {
    manifest.metadata.emplace(key, value.string());
  });
  check_names(manifest);
  return manifest;
}

void put_split(std::string& json, const BoxSplit& split) {
  json += '[';
  put_dims(json, split.shape());
  json += ",[";
  for (std::size_t i = 0; i < split.size(); ++i) {
    put(json, '[', split[i].holder, ',');
    put_dims(json, split[i].offset);
    json += ',';
    put_dims(json, split[i].extents);
    json += "],";
  }
  close_with(json, ']');
  json += "],";
}

void put_array(std::string& json, TreeWriter& writer, const SplitArray& array) {
  json += '[';
  append_json_string(json, array.name);
  put(json, ',', array.split, ',', writer.number_of(array.dtype), ",\"", array.place.device,
      "\",\"", array.place.kind, "\",");
  put_dims(json, array.axis_order);
  json += "],";
}

void put_numbered(std::string& json, std::string_view field,
                  const std::vector<NumberedName>& names) {
  put(json, ",\"", field, "\":{");
  for (const auto& [name, number] : names) {
    append_json_string(json, name);
    put(json, ':', number, ',');
  }
  close_with(json, '}');
}

}  // namespace

std::string name_of_box(std::string_view array, std::span<const std::int64_t> offset) {
  std::string name = concat(kReservedPrefix, "box");
  put_dims(name, offset);
  return concat(name, '.', array);
}

bool is_sharded_manifest(std::string_view start) {
  return start.find(R"("devferry.sharded")") != std::string_view::npos &&
         start.find('"') == start.find(R"("devferry.sharded")");
}

ShardedManifest parse_sharded_manifest(std::string_view text, bool verify) {
  ShardedManifest manifest;
  within(
      [] { return "its manifest"; },
      [&] {
        const JsonDocument document(text, kMaxTreeJsonDepth);
        const std::string_view version = document.root().at("devferry.sharded").string();
        if (version != kManifestVersion) {
          fail<FormatError>("it has format version ", in_quotes(version.substr(0, 20)),
                            ", but this devferry reads version ", kManifestVersion,
                            ": it is damaged or from a newer devferry, so try upgrading");
        }
        if (verify && !text.starts_with(concat(kBeforeManifestVersion, kManifestVersion,
                                               kBeforeManifestChecksum, checksum_of(text)))) {
          fail<FormatError>("it does not match its checksum; if it was edited, pass verify=False");
        }
        manifest = read_fields(document.root());
      });
  return manifest;
}

std::string to_json(const ShardedManifest& manifest) {
  std::string json = concat(kBeforeManifestVersion, kManifestVersion, kBeforeManifestChecksum,
                            std::string(kChecksumDigits, '0'), R"(","metadata":)");
  put_strings(json, manifest.metadata);
  json += R"(,"files":[)";
  for (const auto& [name, seal] : manifest.files) put(json, "[\"", name, "\",\"", seal, "\"],");
  close_with(json, ']');
  json += R"(,"splits":[)";
  for (const BoxSplit& split : manifest.splits) put_split(json, split);
  close_with(json, ']');
  TreeWriter writer(json);
  json += R"(,"arrays":[)";
  for (const SplitArray& array : manifest.arrays) put_array(json, writer, array);
  close_with(json, ']');
  put_numbered(json, "ties", manifest.ties);
  put_numbered(json, "whole", manifest.whole);
  writer.put_values("tree", manifest.tree);
  writer.put_values("python", manifest.notes);
  json += R"(,"dtypes":)";
  writer.put_dtypes();
  json += '}';
  if (std::ssize(json) > kMaxHeaderBytes) {
    fail<std::invalid_argument>("the manifest would have ", json.size(),
                                " bytes, above the limit of 100 MB");
  }
  return json.replace(kManifestChecksumAt, kChecksumDigits, checksum_of(json));
}

void check_names(const ShardedManifest& manifest) {
  std::unordered_map<std::string, bool> is_free;
  for_each_leaf(manifest.tree, [&](const std::string& name, const Tree& leaf) {
    if (!is_free.emplace(name, leaf.get_if<std::nullptr_t>() != nullptr).second) {
      fail<std::invalid_argument>("two leaves have the dotted name ", in_quotes(name));
    }
  });
  const auto take = [&](const std::string& name) {
    if (std::exchange(is_free[name], false)) return;
    fail<std::invalid_argument>(in_quotes(name), " is an array in one tree, but not in another");
  };
  for (const SplitArray& array : manifest.arrays) take(array.name);
  for (const auto& [name, array] : manifest.ties) take(name);
  for (const auto& [name, file] : manifest.whole) take(name);
}

}  // namespace devferry::detail

#include "serial/format/shard_index.hpp"

#include <algorithm>
#include <filesystem>

#include "serial/format/format.hpp"
#include "serial/format/parsing.hpp"

namespace devferry::detail {
namespace {

/// Marks an index of plain files as devferry's.
constexpr std::string_view kWriterKey = "written_by";
constexpr std::string_view kWriter = "devferry";

std::string checked_file_name(std::string_view file) {
  const std::filesystem::path path(file);
  if (file.find('\0') != std::string_view::npos || path.is_absolute() ||
      std::ranges::count(path, "..") > 0) {
    fail<FormatError>("the shard name ", in_quotes(file), " leads outside the index's folder");
  }
  return std::string(file);
}

void read_metadata(Json metadata, ShardIndex& index) {
  if (metadata.kind() != JsonKind::Object) return;
  metadata.for_each_member([&](std::string_view key, Json value) {
    if (key == "total_size" && value.kind() == JsonKind::Integer)
      index.total_size = value.integer();
    if (key == kWriterKey && value.kind() == JsonKind::String)
      index.is_own = value.string() == kWriter;
    if (key != kShardsKey) return;
    index.is_own = true;
    value.for_each_member([&](std::string_view file, Json seal) {
      index.seals.emplace(checked_file_name(file), seal.string());
    });
  });
}

}  // namespace

bool is_json(std::string_view start) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";  // Windows' editors add it.
  if (start.starts_with(kByteOrderMark)) start.remove_prefix(kByteOrderMark.size());
  const std::size_t first = start.find_first_not_of(kWhitespace);
  return first != std::string_view::npos && start[first] == '{' &&
         start.find('\0') == std::string_view::npos;
}

ShardIndex parse_shard_index(std::string_view text) {
  const JsonDocument document = parse_document(text, "the shard index");
  ShardIndex index;
  const auto read_entry = [&](std::string_view name, Json entry) {
    if (entry.kind() != JsonKind::String || entry.string().empty()) {
      fail<FormatError>("it names no file for tensor ", in_quotes(name));
    }
    index.weight_map.emplace_back(name, checked_file_name(entry.string()));
  };
  within([] { return "the shard index"; },
         [&] {
           const Json map = document.root().at("weight_map");
           index.weight_map.reserve(count_distinct(map));
           map.for_each_member(read_entry);
           if (const auto metadata = document.root().find("metadata"))
             read_metadata(*metadata, index);
         });
  return index;
}

std::string to_json(const ShardIndex& index) {
  std::string json = concat(R"({"metadata":{"total_size":)", index.total_size.value_or(0));
  if (index.seals.empty()) {
    put(json, ",\"", kWriterKey, "\":\"", kWriter, '"');
  } else {
    put(json, ",\"", kShardsKey, "\":");
    put_strings(json, index.seals);
  }
  json += R"(},"weight_map":)";
  put_strings(json, index.weight_map);
  return json += '}';
}

}  // namespace devferry::detail

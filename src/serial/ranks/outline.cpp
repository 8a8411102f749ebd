#include "serial/ranks/outline.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "devferry/error.hpp"
#include "layout/standard_types.hpp"
#include "runtime/placing.hpp"
#include "serial/format/header_writer.hpp"
#include "serial/format/tree_reader.hpp"
#include "serial/format/tree_writer.hpp"
#include "serial/packing/aliasing.hpp"
#include "serial/packing/axis_order.hpp"

namespace devferry::detail {
namespace {

DType stored_type(const DType& dtype) {
  return standard_type(dtype) != nullptr ? dtype.native() : dtype;
}

void append_numbers(std::string& bytes, std::span<const std::int64_t> numbers) {
  bytes.append(reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes());
}

/// Writes a tree as a manifest does, with its own tags for arrays, shards and kernels.
class Reporter {
 public:
  explicit Reporter(const Tree& tree) {
    std::vector<Array> arrays;
    for_each_leaf(tree, [&](const std::string& name, const Tree& leaf) {
      if (const auto* array = leaf.get_if<Array>()) arrays.push_back(*array);
      if (const auto* shards = leaf.get_if<Tree::Shards>()) check_shards(*shards, name);
    });
    groups_ = group_by_shared_bytes(arrays);
    report_.outline = R"({"tree":)";
    writer_.put_tree(tree, [&](const Tree& leaf) { put_stored(leaf); });
  }

  RankReport finish(const Tree& notes, const Metadata& metadata) && {
    writer_.put_values("python", notes);
    report_.outline += R"(,"metadata":)";
    put_strings(report_.outline, metadata);
    report_.outline += R"(,"dtypes":)";
    writer_.put_dtypes();
    report_.outline += '}';
    return std::move(report_);
  }

 private:
  void put_stored(const Tree& leaf) {
    if (const auto* array = leaf.get_if<Array>()) {
      leaf_of_array_.push_back(count_);
      put_leaf("array", *array, array->shape(), leaf_of_array_[groups_[leaf_of_array_.size() - 1]]);
    } else if (const auto* shards = leaf.get_if<Tree::Shards>(); shards == nullptr) {
      report_.outline += R"({"kernel":null})";
    } else if (shards->empty()) {
      report_.outline += "null";
      return;
    } else {
      put_shards(*shards);
    }
    ++count_;
  }

  void put_leaf(std::string_view tag, const Array& local, const Dims& shape,
                std::optional<std::size_t> leader) {
    std::string& json = report_.outline;
    const SavedPlacement place = saved_placement(local.buffer());
    put(json, "{\"", tag, "\":[", writer_.number_of(stored_type(local.dtype())), ',');
    put_dims(json, shape);
    put(json, ',', leader ? concat(*leader) : "null", ",\"", place.device, "\",\"", place.kind,
        "\",");
    put_dims(json, axis_order_of(local.layout()));
    json += "]}";
  }

  void put_shards(const Tree::Shards& shards) {
    std::vector<ArrayIdentity> identities;
    append_numbers(report_.boxes, Dims{std::ssize(shards)});
    for (const auto& [local, shape, offset] : shards) {
      append_numbers(report_.boxes, offset);
      append_numbers(report_.boxes, local.shape());
      if (local.layout().size() == 0) continue;
      ArrayIdentity& identity = identities.emplace_back(identity_of(local));
      identity.second += concat(shape, offset);
    }
    std::optional<std::size_t> leader;
    if (!identities.empty()) leader = twins_.try_emplace(identities, count_).first->second;
    put_leaf("shards", shards.front().local, shards.front().shape, leader);
  }

  RankReport report_;
  TreeWriter writer_{report_.outline};
  std::size_t count_ = 0;            ///< Of the outline's leaves so far.
  std::vector<std::size_t> groups_;  ///< These two have an item for each whole array.
  std::vector<std::size_t> leaf_of_array_;
  std::map<std::vector<ArrayIdentity>, std::size_t> twins_;
};

OutlinedLeaf read_leaf(std::string_view tag, Json body, const TreeReader& reader,
                       std::size_t index) {
  using Kind = OutlinedLeaf::Kind;
  if (tag == "kernel") return {Kind::Kernel, DType("uint8"), {}, index};
  const auto [dtype, shape, leader, device, kind, order] = body.items<6>();
  return {tag == "array" ? Kind::Array : Kind::Shards,
          reader.dtype(dtype),
          read_dims(shape),
          leader.kind() == JsonKind::Null ? std::nullopt : std::optional(leader.index(index + 1)),
          {read_spec(device), read_spec(kind)},
          read_axis_order(order)};
}

}  // namespace

RankReport report_tree(const Tree& tree, const Tree& notes, const Metadata& metadata) {
  check_metadata(metadata);
  return Reporter(tree).finish(notes, metadata);
}

Outline parse_outline(std::string_view text) {
  const JsonDocument document(text, kMaxTreeJsonDepth);
  const Json root = document.root();
  const TreeReader reader(root.at("dtypes"));
  Outline outline;
  std::vector<std::size_t> ordinals;
  outline.tree =
      reader.read(root.at("tree"), [&](std::string_view tag, Json body, std::size_t ordinal) {
        outline.leaves.push_back(read_leaf(tag, body, reader, outline.leaves.size()));
        ordinals.push_back(ordinal);
      });
  std::size_t next = 0;
  std::size_t ordinal = 0;
  for_each_leaf(outline.tree, [&](const std::string& name, const Tree& /*leaf*/) {
    if (next < ordinals.size() && ordinals[next] == ordinal) outline.leaves[next++].name = name;
    ++ordinal;
  });
  outline.notes = reader.read_values(root.at("python"));
  root.at("metadata").for_each_member([&](std::string_view key, Json value) {
    outline.metadata.emplace(key, value.string());
  });
  return outline;
}

void BoxCursor::add_next(std::size_t rank, BoxSplit& split) {
  for (std::int64_t left = take(1).front(); left > 0; --left) {
    const Dims offset = take(split.shape().size());
    split.add({rank, offset, take(offset.size())});
  }
}

Dims BoxCursor::take(std::size_t count) {
  Dims numbers(count);
  const std::size_t nbytes = count * sizeof(std::int64_t);
  if (nbytes > rest_.size()) fail<Error>("a rank's list of shards is cut short");
  std::memcpy(numbers.data(), rest_.data(), nbytes);
  rest_.remove_prefix(nbytes);
  return numbers;
}

}  // namespace devferry::detail

#include "serial/format/header_writer.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "runtime/placing.hpp"
#include "serial/format/format.hpp"
#include "serial/format/json.hpp"
#include "serial/format/leaves.hpp"
#include "serial/format/tree_writer.hpp"
#include "serial/packing/packer.hpp"

namespace devferry::detail {
namespace {

using std::invalid_argument;

/// Blocks grow rather than exceed this count, so that a large file's header stays quick to read.
constexpr std::int64_t kManyBlocks = 128 * kKiB;
constexpr std::int64_t kPage = 4 * kKiB;

struct Leaves {
  std::vector<Array> arrays;  ///< In tree order. A kernel is an array of its bytes.
  std::vector<std::string> names;
  std::vector<const Tree*> nodes;
  /// Names in use, which a generated tensor name must not repeat.
  std::set<std::string> taken_names;
};

Array array_to_store(const Tree& leaf, const std::string& name) {
  if (const auto* code = leaf.get_if<Tree::Code>())
    return Array(Buffer::wrap(std::as_bytes(std::span(code->bytes))));
  const auto* shards = leaf.get_if<Tree::Shards>();
  if (shards == nullptr) return leaf.get<Array>();
  check_shards(*shards, name);
  for (const Shard& shard : *shards) {
    if (shard.local.shape() == shard.shape) return shard.local;
  }
  fail<invalid_argument>("cannot save ", in_quotes(name), ": it is only part of an array; ",
                         "save it from all ranks together, with group=");
}

Leaves collect_leaves(const Tree& tree) {
  Leaves leaves;
  std::vector<std::string> other_names;
  for_each_leaf(tree, [&](const std::string& name, const Tree& leaf) {
    if (!is_stored_as_tensor(leaf)) {
      other_names.push_back(name);
      return;
    }
    if (name == kMetadataKey) {
      fail<invalid_argument>("safetensors reserves the name '", name, "'; rename that leaf");
    }
    if (name.starts_with(kReservedPrefix)) leaves.taken_names.insert(name);
    leaves.names.push_back(name);
    leaves.nodes.push_back(&leaf);
  });
  std::vector<std::string_view> names(leaves.names.begin(), leaves.names.end());
  names.insert(names.end(), other_names.begin(), other_names.end());
  if (const auto repeat = find_repeat(names)) {
    fail<invalid_argument>("two leaves have the dotted name ", in_quotes(*repeat),
                           "; rename one of them");
  }

  leaves.arrays.reserve(leaves.nodes.size());
  for (const Tree* leaf : leaves.nodes) {
    leaves.arrays.push_back(array_to_store(*leaf, leaves.names[leaves.arrays.size()]));
  }
  return leaves;
}

/// Describes each storage as one safetensors tensor.
class Tensors {
 public:
  Tensors(const Leaves& leaves, const Packing& packing)
      : leaves_(leaves),
        packing_(packing),
        order_(packing.storages.size()),
        positions_(order_.size()) {
    for (const Storage& storage : packing.storages) {
      types_.push_back(storage.owner ? find_tensor_type(packing.views[*storage.owner].dtype)
                                     : nullptr);
    }
    // The format allows no padding, so tensors stay aligned only if the widest types come first.
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, std::greater(), [&](std::size_t storage) {
      return types_[storage] != nullptr ? types_[storage]->bits : 8;
    });
    for (std::size_t i = 0; i < order_.size(); ++i) positions_[order_[i]] = i;
  }

  /// The storages' indices, in the order in which the file holds them.
  const std::vector<std::size_t>& order() const { return order_; }
  std::size_t position(std::size_t storage) const { return positions_[storage]; }

  /// Whether the safetensors entry describes this array fully, so that it needs no view.
  bool is_ordinary(std::size_t array) const {
    const std::size_t storage = packing_.views[array].storage;
    return packing_.storages[storage].owner == array && types_[storage] != nullptr;
  }

  PlannedTensor describe(std::size_t index) const {
    const Storage& storage = packing_.storages[index];
    return {.name = storage.owner ? leaves_.names[*storage.owner] : generated_name(index),
            .code = types_[index] != nullptr ? types_[index]->safetensors_code : "U8",
            .shape = shape_of(index),
            .bytes = {0, storage.bytes.layout().nbytes()},
            .is_named_by_leaf = storage.owner.has_value()};
  }

  /// Appends the manifest's field, unless every tensor was in C order.
  void put_axis_orders(std::string& json) const {
    std::string entries;
    for (const std::size_t index : order_) {
      const Dims& axes = packing_.storages[index].axis_order;
      if (axes.empty()) continue;
      put(entries, '[', positions_[index], ',');
      put_dims(entries, axes);
      entries += "],";
    }
    if (entries.empty()) return;
    put(json, R"(,"orders":[)", entries);
    close_with(json, ']');
  }

  void put_places(std::string& json) const {
    std::vector<std::pair<SavedPlacement, std::size_t>> runs;
    for (const std::size_t index : order_) {
      SavedPlacement place = saved_placement(packing_.storages[index].bytes.buffer());
      if (runs.empty() || runs.back().first.device != place.device ||
          runs.back().first.kind != place.kind) {
        runs.emplace_back(std::move(place), 0);
      }
      ++runs.back().second;
    }
    json += '[';
    for (const auto& [place, count] : runs) {
      json += '[';
      append_json_string(json, place.device);
      json += ',';
      append_json_string(json, place.kind);
      put(json, ',', count, "],");
    }
    close_with(json, ']');
  }

 private:
  std::string generated_name(std::size_t storage) const {
    std::string name = concat(kReservedPrefix, "shared.", positions_[storage]);
    while (leaves_.taken_names.contains(name)) name += '_';
    return name;
  }

  Dims shape_of(std::size_t index) const {
    const Storage& storage = packing_.storages[index];
    if (storage.owner) {
      const Layout& layout = packing_.views[*storage.owner].layout;
      Dims shape = layout.shape();
      if (types_[index] == nullptr) shape.push_back(layout.itemsize());
      if (shape.size() <= kMaxRank) return shape;
    }
    return {storage.bytes.layout().nbytes()};
  }

  const Leaves& leaves_;
  const Packing& packing_;
  std::vector<const StandardType*> types_;  ///< Null for plain bytes.
  std::vector<std::size_t> order_;
  std::vector<std::size_t> positions_;
};

void put_array(std::string& json, TreeWriter& writer, const PackedView& view, std::size_t tensor,
               bool is_ordinary) {
  if (is_ordinary) {
    put(json, R"({"tensor":)", tensor, '}');
    return;
  }
  put(json, R"({"view":[)", tensor, ',', writer.number_of(view.dtype), ',');
  put_dims(json, view.layout.shape());
  json += ',';
  put_dims(json, view.layout.strides());
  put(json, ',', view.layout.offset(), "]}");
}

std::string write_manifest(const Tree& tree, const Extras& extras, const Packing& packing,
                           const Tensors& tensors, std::int64_t block_bytes) {
  std::string json = concat(R"({"block_size":)", block_bytes, R"(,"places":)");
  tensors.put_places(json);
  TreeWriter writer(json);
  json += R"(,"tree":)";
  std::size_t array = 0;
  writer.put_tree(tree, [&](const Tree& leaf) {
    const PackedView& view = packing.views[array];
    if (leaf.get_if<Tree::Code>() != nullptr) {
      put(json, R"({"kernel":)", tensors.position(view.storage), '}');
    } else {
      put_array(json, writer, view, tensors.position(view.storage), tensors.is_ordinary(array));
    }
    ++array;
  });
  tensors.put_axis_orders(json);
  if (extras.notes != nullptr) writer.put_values("python", *extras.notes);
  if (extras.whole != nullptr) writer.put_values("whole", *extras.whole);
  json += R"(,"dtypes":)";
  writer.put_dtypes();
  return json += '}';
}

/// Appends each entry, followed by a comma.
void put_metadata(std::string& json, const Metadata& metadata) {
  check_metadata(metadata);
  for (const auto& [key, value] : metadata) {
    append_json_string(json, key);
    json += ':';
    append_json_string(json, value);
    json += ',';
  }
  // Hugging Face's loaders refuse a file that has metadata but names no framework in it.
  if (!metadata.contains("format")) json += R"("format":"pt",)";
}

void check_header_size(std::int64_t nbytes) {
  if (nbytes <= kMaxHeaderBytes) return;
  fail<invalid_argument>("the header would have ", nbytes, " bytes or more, above the limit of ",
                         "100 MB; store long lists and strings as arrays, or use several files");
}

/// Ends a header that has been written up to its last entry of metadata, and places the tensors
/// behind it.
void finish_head(PlannedFile& file) {
  std::string& head = file.head;
  close_with(head, '}');
  for (PlannedTensor& tensor : file.tensors) {
    tensor.bytes = {file.data_bytes, checked_add(file.data_bytes, tensor.bytes.size())};
    file.data_bytes = tensor.bytes.end;
    head += ',';
    append_json_string(head, tensor.name);
    put(head, R"(:{"dtype":")", tensor.code, R"(","shape":)");
    put_dims(head, tensor.shape);
    put(head, R"(,"data_offsets":[)", tensor.bytes.begin, ',', tensor.bytes.end, "]}");
  }
  head += '}';

  // Large data starts on a page boundary, so that the operating system handles no partial pages.
  head.resize(round_up(std::ssize(head), file.data_bytes >= kMiB ? kPage : kLengthBytes), ' ');
  const std::int64_t length = std::ssize(head) - kLengthBytes;
  check_header_size(length);
  std::memcpy(head.data(), &length, sizeof length);
  checked_add(std::ssize(head), file.data_bytes);
  for (PlannedTensor& tensor : file.tensors) {
    tensor.bytes = {tensor.bytes.begin + std::ssize(head), tensor.bytes.end + std::ssize(head)};
  }
}

}  // namespace

void check_metadata(const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    if (!key.starts_with(kReservedPrefix)) continue;
    fail<invalid_argument>("the metadata key ", in_quotes(key), " is reserved, as is any that ",
                           "starts with '", kReservedPrefix, "'");
  }
}

PlannedFile plan_file(const Tree& tree, const Metadata& metadata, const Extras& extras) {
  const Leaves leaves = collect_leaves(tree);
  Packing packing = plan_packing(leaves.arrays, PackedForm::Portable);
  const Tensors tensors(leaves, packing);

  PlannedFile file{.head = std::string(kLengthBytes, '\0'), .block_bytes = kMinBlockBytes};
  std::int64_t data_bytes = 0;
  for (const Storage& storage : packing.storages) {
    data_bytes = checked_add(data_bytes, storage.bytes.layout().nbytes());
  }
  while (file.block_bytes < kMaxBlockBytes && data_bytes / file.block_bytes > kManyBlocks) {
    file.block_bytes *= 2;
  }
  file.tensors.reserve(packing.storages.size());
  for (const std::size_t index : tensors.order()) {
    PlannedTensor& tensor = file.tensors.emplace_back(tensors.describe(index));
    tensor.first_block = file.block_count;
    file.block_count += ceil_div(tensor.bytes.size(), file.block_bytes);
  }

  std::string& head = file.head;
  put(head, kBeforeVersion, kVersion, kBeforeChecksum, std::string(kChecksumDigits, '0'), "\",\"",
      kBlocksKey, "\":\"");
  file.checksums_at = head.size();
  const std::size_t digits_end = head.size() + (file.block_count * kChecksumDigits);
  check_header_size(static_cast<std::int64_t>(digits_end) - kLengthBytes);
  head.resize(digits_end, '0');
  put(head, "\",\"", kManifestKey, "\":");
  append_json_string(head, write_manifest(tree, extras, packing, tensors, file.block_bytes));
  head += ',';
  put_metadata(head, metadata);
  if (!metadata.contains("format")) put(head, '"', kAddedFormatKey, R"(":"",)");
  finish_head(file);

  file.extents.reserve(file.tensors.size());
  for (std::size_t i = 0; i < file.tensors.size(); ++i) {
    file.extents.push_back(
        {file.tensors[i].bytes, std::move(packing.storages[tensors.order()[i]].bytes)});
  }
  return file;
}

std::vector<std::size_t> assign_shards(std::span<const std::int64_t> sizes,
                                       std::int64_t max_bytes) {
  if (max_bytes <= 0) fail<invalid_argument>("max_shard_size must be positive, not ", max_bytes);
  std::vector<std::size_t> shards;
  shards.reserve(sizes.size());
  std::size_t shard = 0;
  std::int64_t filled = 0;
  for (const std::int64_t nbytes : sizes) {
    if (filled > 0 && nbytes > 0 && nbytes > max_bytes - filled) {
      ++shard;
      filled = 0;
    }
    filled += nbytes;
    shards.push_back(shard);
  }
  return shards;
}

std::vector<Tree> split_into_shards(const Tree& tree, std::int64_t max_bytes) {
  const Leaves leaves = collect_leaves(tree);
  const Packing packing = plan_packing(leaves.arrays, PackedForm::Portable);
  std::vector<std::int64_t> sizes;
  sizes.reserve(packing.storages.size());
  for (const Storage& storage : packing.storages) sizes.push_back(storage.bytes.layout().nbytes());
  const std::vector<std::size_t> shards = assign_shards(sizes, max_bytes);
  std::vector<Tree::Dict> dicts(shards.empty() ? 1 : shards.back() + 1);
  for (std::size_t i = 0; i < leaves.names.size(); ++i) {
    dicts[shards[packing.views[i].storage]].emplace_back(leaves.names[i], *leaves.nodes[i]);
  }
  return {std::move_iterator(dicts.begin()), std::move_iterator(dicts.end())};
}

PlannedFile plan_plain_file(std::vector<PlannedTensor> tensors, const Metadata& metadata) {
  PlannedFile file{.head = std::string(kLengthBytes, '\0'), .tensors = std::move(tensors)};
  put(file.head, "{\"", kMetadataKey, "\":{");
  put_metadata(file.head, metadata);
  finish_head(file);
  return file;
}

}  // namespace devferry::detail

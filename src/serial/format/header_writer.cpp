#include "serial/format/header_writer.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "runtime/placing.hpp"
#include "serial/format/format.hpp"
#include "serial/format/json.hpp"
#include "serial/format/leaves.hpp"
#include "serial/packing/packer.hpp"

namespace devferry::detail {
namespace {

using std::invalid_argument;

/// Blocks grow rather than exceed this count, so that a large file's header stays quick to read.
constexpr std::int64_t kManyBlocks = 128 * kKiB;
constexpr std::int64_t kPage = 4 * kKiB;

template <class... Pieces>
void put(std::string& json, const Pieces&... pieces) {
  (append(json, pieces), ...);
}

void put_dims(std::string& json, const Dims& dims) {
  json += '[';
  for (std::size_t i = 0; i < dims.size(); ++i) put(json, i > 0 ? "," : "", dims[i]);
  json += ']';
}

/// Closes a list or object, dropping the comma after its last entry.
void close_with(std::string& json, char bracket) {
  if (json.back() == ',') json.pop_back();
  json += bracket;
}

template <class Number>
std::string hex_of(const Number& number) {
  return to_hex({reinterpret_cast<const char*>(&number), sizeof number});
}

struct Leaves {
  std::vector<Array> arrays;  ///< In tree order. A kernel is an array of its bytes.
  std::vector<std::string> names;
  /// Names in use, which a generated tensor name must not repeat.
  std::set<std::string> taken_names;
};

Leaves collect_leaves(const Tree& tree) {
  Leaves leaves;
  std::vector<const Tree*> stored;
  std::vector<std::string> other_names;
  for_each_leaf(tree, [&](const std::string& name, const Tree& leaf) {
    if (leaf.get_if<Array>() == nullptr && leaf.get_if<Tree::Code>() == nullptr) {
      other_names.push_back(name);
      return;
    }
    if (name == kMetadataKey) {
      fail<invalid_argument>("safetensors reserves the name '", name, "'; rename that leaf");
    }
    if (name.starts_with(kReservedPrefix)) leaves.taken_names.insert(name);
    leaves.names.push_back(name);
    stored.push_back(&leaf);
  });
  std::vector<std::string_view> names(leaves.names.begin(), leaves.names.end());
  names.insert(names.end(), other_names.begin(), other_names.end());
  if (const auto repeat = find_repeat(names)) {
    fail<invalid_argument>("two leaves have the dotted name ", in_quotes(*repeat),
                           "; rename one of them");
  }

  leaves.arrays.reserve(stored.size());
  for (const Tree* leaf : stored) {
    const auto* code = leaf->get_if<Tree::Code>();
    leaves.arrays.push_back(code != nullptr
                                ? Array(Buffer::wrap(std::as_bytes(std::span(code->bytes))))
                                : leaf->get<Array>());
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

  void put_entries(std::string& json) const {
    std::int64_t offset = 0;
    for (const std::size_t index : order_) {
      const Storage& storage = packing_.storages[index];
      const std::int64_t nbytes = storage.bytes.layout().nbytes();
      json += ',';
      append_json_string(json,
                         storage.owner ? leaves_.names[*storage.owner] : generated_name(index));
      put(json, R"(:{"dtype":")", types_[index] != nullptr ? types_[index]->safetensors_code : "U8",
          R"(","shape":)");
      put_dims(json, shape_of(index));
      put(json, R"(,"data_offsets":[)", offset, ',', offset + nbytes, "]}");
      offset += nbytes;
    }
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

class TreeWriter {
 public:
  TreeWriter(std::string& json, const Packing& packing, const Tensors& tensors)
      : json_(json), packing_(packing), tensors_(tensors) {}

  void put_tree(const Tree& tree) {
    if (const auto* dict = tree.get_if<Tree::Dict>()) {
      json_ += R"({"dict":[)";
      for (const auto& [key, value] : *dict) {
        put_item(key);
        put_item(value);
      }
      close_with(json_, ']');
      json_ += '}';
    } else if (const Tree::List* items = items_of(tree)) {
      const bool is_tuple = tree.get_if<Tree::Tuple>() != nullptr;
      json_ += is_tuple ? R"({"tuple":[)" : "[";
      for (const Tree& item : *items) put_item(item);
      close_with(json_, ']');
      if (is_tuple) json_ += '}';
    } else if (tree.get_if<Array>() != nullptr) {
      put_array(next_array_++);
    } else if (tree.get_if<Tree::Code>() != nullptr) {
      put(json_, R"({"kernel":)", tensors_.position(packing_.views[next_array_++].storage), '}');
    } else {
      put_value(tree);
    }
  }

  /// Writes the dtypes that `put_tree` has referred to by number.
  void put_dtypes() {
    json_ += '[';
    for (const DType& dtype : dtypes_) {
      put_dtype(dtype);
      json_ += ',';
    }
    close_with(json_, ']');
  }

 private:
  void put_item(const Tree& tree) {
    put_tree(tree);
    json_ += ',';
  }

  void put_array(std::size_t index) {
    const PackedView& view = packing_.views[index];
    if (tensors_.is_ordinary(index)) {
      put(json_, R"({"tensor":)", tensors_.position(view.storage), '}');
      return;
    }
    put(json_, R"({"view":[)", tensors_.position(view.storage), ',', number_of(view.dtype), ',');
    put_dims(json_, view.layout.shape());
    json_ += ',';
    put_dims(json_, view.layout.strides());
    put(json_, ',', view.layout.offset(), "]}");
  }

  void put_value(const Tree& leaf) {
    if (const auto* text = leaf.get_if<std::string>()) {
      append_json_string(json_, *text);
    } else if (const auto* truth = leaf.get_if<bool>()) {
      json_ += *truth ? "true" : "false";
    } else if (const auto* integer = leaf.get_if<std::int64_t>()) {
      put(json_, *integer);
    } else if (const auto* real = leaf.get_if<double>()) {
      put(json_, R"({"float":")", hex_of(*real), "\"}");
    } else if (const auto* complex = leaf.get_if<std::complex<double>>()) {
      put(json_, R"({"complex":")", hex_of(*complex), "\"}");
    } else if (const auto* big = leaf.get_if<Tree::BigInteger>()) {
      if (!is_big_integer(big->hex)) {
        fail<invalid_argument>(in_quotes(big->hex), " is no hexadecimal integer outside 64 bits");
      }
      put(json_, R"({"int":")", big->hex, "\"}");
    } else if (const auto* scalar = leaf.get_if<Tree::Scalar>()) {
      if (std::ssize(scalar->bytes) != scalar->dtype.itemsize()) {
        fail<invalid_argument>("a scalar of type ", scalar->dtype.name(), " cannot have ",
                               scalar->bytes.size(), " bytes");
      }
      put(json_, R"({"scalar":[)", number_of(scalar->dtype), ",\"", to_hex(scalar->bytes), "\"]}");
    } else {
      json_ += "null";
    }
  }

  std::size_t number_of(const DType& dtype) {
    for (auto [known, end] = numbers_.equal_range(dtype.name()); known != end; ++known) {
      if (dtypes_[known->second] == dtype) return known->second;
    }
    if (dtype.itemsize() == 0) fail<invalid_argument>("the type ", dtype.name(), " has no size");
    numbers_.emplace(dtype.name(), dtypes_.size());
    dtypes_.push_back(dtype);
    return dtypes_.size() - 1;
  }

  void put_dtype(const DType& dtype) {
    if (standard_type(dtype) != nullptr && dtype.is_native()) {
      append_json_string(json_, dtype.name());
      return;
    }
    json_ += R"({"name":)";
    append_json_string(json_, dtype.name());
    if (const std::optional<int> precision = long_double_precision(dtype)) {
      put(json_, R"(,"long_double":)", *precision);
    }
    put(json_, R"(,"itemsize":)", dtype.itemsize(), R"(,"parts":[)");
    for (const DType::Part& part : dtype.parts()) {
      put(json_, '[', part.offset, ',', part.size, ',', part.word,
          part.swapped ? ",true]," : ",false],");
    }
    close_with(json_, ']');
    json_ += '}';
  }

  std::string& json_;
  const Packing& packing_;
  const Tensors& tensors_;
  std::size_t next_array_ = 0;
  std::vector<DType> dtypes_;
  std::unordered_multimap<std::string, std::size_t> numbers_;
};

std::string write_manifest(const Tree& tree, const Packing& packing, const Tensors& tensors,
                           std::int64_t block_bytes) {
  std::string json = concat(R"({"block_size":)", block_bytes, R"(,"places":)");
  tensors.put_places(json);
  TreeWriter writer(json, packing, tensors);
  json += R"(,"tree":)";
  writer.put_tree(tree);
  json += R"(,"dtypes":)";
  writer.put_dtypes();
  return json += '}';
}

void put_metadata(std::string& json, const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(kReservedPrefix)) {
      fail<invalid_argument>("the metadata key ", in_quotes(key), " is reserved, as is any that ",
                             "starts with '", kReservedPrefix, "'");
    }
    json += ',';
    append_json_string(json, key);
    json += ':';
    append_json_string(json, value);
  }
  // Hugging Face's loaders refuse a file that has metadata but names no framework in it.
  if (!metadata.contains("format")) put(json, R"(,"format":"pt",")", kAddedFormatKey, R"(":"")");
}

void check_header_size(std::int64_t nbytes) {
  if (nbytes <= kMaxHeaderBytes) return;
  fail<invalid_argument>("the header would have ", nbytes, " bytes or more, above the limit of ",
                         "100 MB; store long lists and strings as arrays, or use several files");
}

}  // namespace

PlannedFile plan_file(const Tree& tree, const Metadata& metadata) {
  const Leaves leaves = collect_leaves(tree);
  Packing packing = plan_packing(leaves.arrays, PackedForm::Portable);
  const Tensors tensors(leaves, packing);

  PlannedFile file{
      .head = std::string(kLengthBytes, '\0'), .block_bytes = kMinBlockBytes, .tensors = {}};
  for (const Storage& storage : packing.storages) {
    file.data_bytes = checked_add(file.data_bytes, storage.bytes.layout().nbytes());
  }
  while (file.block_bytes < kMaxBlockBytes && file.data_bytes / file.block_bytes > kManyBlocks) {
    file.block_bytes *= 2;
  }

  std::string& head = file.head;
  put(head, kBeforeVersion, kVersion, kBeforeChecksum, std::string(kChecksumDigits, '0'), "\",\"",
      kBlocksKey, "\":\"");
  std::size_t digits_end = head.size();
  file.tensors.reserve(packing.storages.size());
  for (const std::size_t index : tensors.order()) {
    const Array& bytes = packing.storages[index].bytes;
    file.tensors.push_back({bytes, digits_end});
    digits_end += kChecksumDigits * ceil_div(bytes.layout().nbytes(), file.block_bytes);
  }
  check_header_size(static_cast<std::int64_t>(digits_end) - kLengthBytes);
  head.resize(digits_end, '0');
  put(head, "\",\"", kManifestKey, "\":");
  append_json_string(head, write_manifest(tree, packing, tensors, file.block_bytes));
  put_metadata(head, metadata);
  head += '}';
  tensors.put_entries(head);
  head += '}';

  // Large data starts on a page boundary, so that the operating system handles no partial pages.
  head.resize(round_up(std::ssize(head), file.data_bytes >= kMiB ? kPage : kLengthBytes), ' ');
  const std::int64_t length = std::ssize(head) - kLengthBytes;
  check_header_size(length);
  std::memcpy(head.data(), &length, sizeof length);
  return file;
}

}  // namespace devferry::detail

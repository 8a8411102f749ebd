#include "serial/format/manifest.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "devferry/error.hpp"
#include "serial/format/leaves.hpp"

namespace devferry::detail {
namespace {

/// A container takes two levels of JSON: an object around a list. The manifest and a view add a
/// few.
constexpr std::size_t kMaxJsonDepth = (2 * kMaxNesting) + 4;

void read_blocks(Json size, Header& header) {
  header.block_bytes = size.integer();
  if (header.block_bytes < kMinBlockBytes || header.block_bytes > kMaxBlockBytes ||
      !std::has_single_bit(static_cast<std::uint64_t>(header.block_bytes))) {
    fail<FormatError>(header.block_bytes, " is not a block size");
  }
  std::size_t blocks = 0;
  for (StoredTensor& tensor : header.tensors) {
    tensor.first_block = blocks;
    blocks += ceil_div(tensor.bytes.size(), header.block_bytes);
  }
  if (header.checksums.size() != blocks * kChecksumDigits) {
    fail<FormatError>("the checksums are not one for each of ", blocks, " blocks");
  }
}

/// Reads a device spec or a memory kind: a word, perhaps with a colon and a small number. Only the
/// form is checked, since a later version may know more words.
std::string read_spec(Json json) {
  const std::string_view spec = json.string();
  const std::string_view word = spec.substr(0, spec.find(':'));
  const std::string_view number = word.size() < spec.size() ? spec.substr(word.size() + 1) : "0";
  const auto is_made_of = [](std::string_view text, std::string_view letters, std::size_t most) {
    return !text.empty() && text.size() <= most && text.find_first_not_of(letters) == text.npos;
  };
  if (!is_made_of(word, "abcdefghijklmnopqrstuvwxyz0123456789_", 64) ||
      !is_made_of(number, "0123456789", 9)) {
    fail<FormatError>(in_quotes(spec), " names no device or kind");
  }
  return std::string(spec);
}

void read_places(Json runs, Header& header) {
  std::size_t placed = 0;
  runs.for_each_item([&](Json run) {
    const auto [device, kind, count] = run.items<3>();
    for (std::size_t left = count.index(header.tensors.size() - placed + 1); left > 0; --left) {
      header.tensors[placed++].place = header.places.size();
    }
    header.places.push_back({read_spec(device), read_spec(kind)});
  });
  if (placed != header.tensors.size()) fail<FormatError>("some tensors have no place");
}

void read_axis_orders(Json orders, Header& header) {
  orders.for_each_item([&](Json entry) {
    const auto [number, axes] = entry.items<2>();
    StoredTensor& tensor = header.tensors[number.index(header.tensors.size())];
    tensor.axis_order = read_dims(axes);
    Dims all_axes(tensor.axis_order.size());
    std::iota(all_axes.begin(), all_axes.end(), 0);
    if (!std::ranges::is_permutation(tensor.axis_order, all_axes)) {
      fail<FormatError>(tensor.axis_order, " is not an order of axes");
    }
  });
}

DType read_dtype(Json json) {
  if (json.kind() == JsonKind::String) {
    const std::optional<DType> standard = DType::find(json.string());
    if (!standard) fail<FormatError>("the dtype ", in_quotes(json.string()), " is unknown");
    return *standard;
  }
  std::vector<DType::Part> parts;
  json.at("parts").for_each_item([&](Json part) {
    const auto [offset, size, word, swapped] = part.items<4>();
    parts.push_back({offset.integer(), size.integer(), word.integer(), swapped.boolean()});
  });
  const std::int64_t itemsize = json.at("itemsize").integer();
  if (itemsize <= 0) fail<FormatError>("a dtype has item size ", itemsize);
  DType dtype = DType::custom(std::string(json.at("name").string()), itemsize, std::move(parts));
  const std::optional<int> precision = long_double_precision(dtype);
  if (precision && json.at("long_double").integer() != *precision) {
    fail<FormatError>("it holds a long double of ", json.at("long_double").integer(),
                      " bits of precision, but this machine's has ", *precision);
  }
  return dtype;
}

template <class Number>
Number read_bits(Json json) {
  const std::string bytes = from_hex(json.string());
  if (bytes.size() != sizeof(Number)) fail<FormatError>("a number has ", bytes.size(), " bytes");
  std::array<char, sizeof(Number)> bits{};
  std::ranges::copy(bytes, bits.begin());
  return std::bit_cast<Number>(bits);
}

class TreeReader {
 public:
  TreeReader(Json dtypes, Header& header) : header_(header) {
    dtypes.for_each_item([&](Json dtype) { dtypes_.push_back(read_dtype(dtype)); });
  }

  Tree read(Json json) {
    if (json.kind() == JsonKind::Array) return read_items(json);
    if (json.kind() != JsonKind::Object) {
      ++ordinal_;
      return read_plain(json);
    }
    const auto [tag, body] = only_member(json);
    if (tag == "dict") return read_dict(body);
    if (tag == "tuple") return Tree::Tuple{read_items(body)};
    Tree leaf = read_tagged_leaf(tag, body);
    ++ordinal_;
    return leaf;
  }

  /// Reads a tree that has no arrays or kernels.
  Tree read_values(Json json) {
    const std::size_t leaves = header_.contents.leaves.size();
    Tree tree = read(json);
    if (header_.contents.leaves.size() != leaves) fail<FormatError>("an array is out of place");
    for_each_leaf(tree, [](const std::string&, const Tree&) {});  // Checks the keys.
    return tree;
  }

 private:
  static std::pair<std::string_view, Json> only_member(Json json) {
    std::pair<std::string_view, Json> member;
    std::size_t count = 0;
    json.for_each_member([&](std::string_view tag, Json body) {
      member = {tag, body};
      ++count;
    });
    if (count != 1) fail<FormatError>("a node of the tree has ", count, " tags");
    return member;
  }

  static Tree read_plain(Json json) {
    if (json.kind() == JsonKind::Null) return nullptr;
    if (json.kind() == JsonKind::Bool) return json.boolean();
    if (json.kind() == JsonKind::String) return std::string(json.string());
    return json.integer();
  }

  static Tree read_big_integer(Json json) {
    if (!is_big_integer(json.string())) fail<FormatError>("a large integer is malformed");
    return Tree::BigInteger{std::string(json.string())};
  }

  Tree::List read_items(Json json) {
    Tree::List items;
    items.reserve(json.size());
    json.for_each_item([&](Json item) { items.push_back(read(item)); });
    return items;
  }

  Tree::Dict read_dict(Json json) {
    if (json.size() % 2 != 0) fail<FormatError>("a key of the tree has no value");
    Tree::Dict dict;
    dict.reserve(json.size() / 2);
    std::size_t count = 0;
    json.for_each_item([&](Json item) {
      if (count++ % 2 == 1) {
        dict.back().second = read(item);
      } else if (item.kind() == JsonKind::Object) {
        dict.emplace_back(read_big_integer(item.at("int")), nullptr);
      } else {
        dict.emplace_back(read_plain(item), nullptr);
      }
    });
    return dict;
  }

  Tree read_tagged_leaf(std::string_view tag, Json body) {
    if (tag == "int") return read_big_integer(body);
    if (tag == "float") return read_bits<double>(body);
    if (tag == "complex") return read_bits<std::complex<double>>(body);
    if (tag == "scalar") return read_scalar(body);

    std::vector<StoredLeaf>& leaves = header_.contents.leaves;
    if (tag == "view") {
      leaves.push_back(read_view(body));
    } else if (tag == "tensor" || tag == "kernel") {
      leaves.push_back(whole_tensor(header_, body.index(header_.tensors.size()), ordinal_));
      if (tag == "kernel") leaves.back().role = StoredLeaf::Role::Code;
    } else {
      fail<FormatError>("a node of the tree has the unknown tag ", in_quotes(tag));
    }
    return nullptr;
  }

  Tree read_scalar(Json body) const {
    const auto [dtype, digits] = body.items<2>();
    Tree::Scalar scalar{dtypes_[dtype.index(dtypes_.size())], from_hex(digits.string())};
    if (std::ssize(scalar.bytes) != scalar.dtype.itemsize()) {
      fail<FormatError>("a scalar has ", scalar.bytes.size(), " bytes, unlike its dtype");
    }
    return scalar;
  }

  StoredLeaf read_view(Json body) const {
    const auto [tensor, dtype, shape, strides, offset] = body.items<5>();
    const DType& type = dtypes_[dtype.index(dtypes_.size())];
    StoredLeaf leaf{StoredLeaf::Role::Array, tensor.index(header_.tensors.size()), type,
                    Layout(read_dims(shape), read_dims(strides), type.itemsize(), offset.integer()),
                    ordinal_};
    const StoredTensor& stored = header_.tensors[leaf.tensor];
    if (leaf.layout.span().begin < 0 || leaf.layout.span().end > stored.bytes.size()) {
      fail<FormatError>("a view reaches outside tensor ", in_quotes(stored.name));
    }
    return leaf;
  }

  Header& header_;
  std::vector<DType> dtypes_;
  std::size_t ordinal_ = 0;
};

}  // namespace

void read_manifest(std::string_view text, Header& header) {
  const JsonDocument document(text, kMaxJsonDepth);
  const Json manifest = document.root();
  read_blocks(manifest.at("block_size"), header);
  read_places(manifest.at("places"), header);
  Contents& contents = header.contents;
  contents.leaves.reserve(header.tensors.size());
  TreeReader reader(manifest.at("dtypes"), header);
  contents.tree = reader.read(manifest.at("tree"));
  if (const auto orders = manifest.find("orders")) read_axis_orders(*orders, header);
  if (const auto notes = manifest.find("python")) contents.notes = reader.read_values(*notes);
  if (const auto whole = manifest.find("whole")) header.whole_tree = reader.read_values(*whole);

  auto next = contents.leaves.begin();
  std::size_t ordinal = 0;
  for_each_leaf(contents.tree, [&](const std::string& name, const Tree& /*leaf*/) {
    if (next != contents.leaves.end() && next->ordinal == ordinal) (next++)->name = name;
    ++ordinal;
  });
}

StoredLeaf whole_tensor(const Header& header, std::size_t tensor, std::size_t ordinal) {
  const StoredTensor& stored = header.tensors[tensor];
  if (const DType* dtype = stored.type->dtype()) {
    return {StoredLeaf::Role::Array, tensor, *dtype,
            Layout::compact(stored.shape, dtype->itemsize()), ordinal};
  }
  // Elements smaller than a byte are described as their packed bytes, in rows if those are whole.
  Dims shape = stored.shape;
  const std::int64_t row_bits = shape.empty() ? 0 : checked_mul(shape.back(), stored.type->bits);
  if (shape.empty() || row_bits % 8 != 0) {
    shape = {stored.bytes.size()};
  } else {
    shape.back() = row_bits / 8;
  }
  return {StoredLeaf::Role::Array, tensor, DType("uint8"), Layout::compact(std::move(shape), 1),
          ordinal};
}

Dims read_dims(Json list) {
  if (list.size() > kMaxRank) fail<FormatError>(list.size(), " axes are above the limit of 64");
  Dims dims;
  list.for_each_item([&](Json item) { dims.push_back(item.integer()); });
  return dims;
}

}  // namespace devferry::detail

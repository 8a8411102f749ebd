#include "serial/format/tree_reader.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "devferry/error.hpp"
#include "serial/format/format.hpp"

namespace devferry::detail {
namespace {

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

/// The reading of one tree.
class NodeReader {
 public:
  NodeReader(const TreeReader& types, TreeReader::ReadStored read_stored)
      : types_(types), read_stored_(read_stored) {}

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
    read_stored_(tag, body, ordinal_);
    return nullptr;
  }

  Tree read_scalar(Json body) const {
    const auto [dtype, digits] = body.items<2>();
    Tree::Scalar scalar{types_.dtype(dtype), from_hex(digits.string())};
    if (std::ssize(scalar.bytes) != scalar.dtype.itemsize()) {
      fail<FormatError>("a scalar has ", scalar.bytes.size(), " bytes, unlike its dtype");
    }
    return scalar;
  }

  const TreeReader& types_;
  TreeReader::ReadStored read_stored_;
  std::size_t ordinal_ = 0;
};

}  // namespace

TreeReader::TreeReader(Json dtypes) {
  dtypes.for_each_item([&](Json dtype) { dtypes_.push_back(read_dtype(dtype)); });
}

Tree TreeReader::read(Json json, ReadStored read_stored) const {
  return NodeReader(*this, read_stored).read(json);
}

Tree TreeReader::read_values(Json json) const {
  Tree tree = read(json, [](std::string_view tag, Json /*body*/, std::size_t /*ordinal*/) {
    fail<FormatError>("a node with the tag ", in_quotes(tag), " is out of place");
  });
  for_each_leaf(tree, [](const std::string&, const Tree&) {});
  return tree;
}

Dims read_dims(Json list) {
  if (list.size() > kMaxRank) fail<FormatError>(list.size(), " axes are above the limit of 64");
  Dims dims;
  list.for_each_item([&](Json item) { dims.push_back(item.integer()); });
  return dims;
}

Dims read_axis_order(Json list) {
  Dims order = read_dims(list);
  Dims all_axes(order.size());
  std::iota(all_axes.begin(), all_axes.end(), 0);
  if (!std::ranges::is_permutation(order, all_axes)) {
    fail<FormatError>(order, " is not an order of axes");
  }
  return order;
}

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

}  // namespace devferry::detail

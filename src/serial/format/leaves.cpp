#include "serial/format/leaves.hpp"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

#include "devferry/error.hpp"
#include "serial/format/split.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// The limit on the total size of the dotted names. Every leaf's name repeats the keys above it, so
/// a few long keys can make the names far larger than the tree.
constexpr std::size_t kMaxNameBytes = 500'000'000;

bool is_container(const Tree& tree) {
  return items_of(tree) != nullptr || tree.get_if<Tree::Dict>() != nullptr;
}

class Walk {
 public:
  explicit Walk(FunctionRef<void(const std::string&, const Tree&)> visit) : visit_(visit) {}

  void enter(const Tree& tree, int depth) {
    if (!is_container(tree)) {
      name_bytes_ += name_.size();
      if (name_bytes_ > kMaxNameBytes) {
        fail<std::invalid_argument>("the dotted names add up to more than the limit of 500 MB");
      }
      visit_(name_, tree);
      return;
    }
    if (depth == kMaxNesting) {
      fail<std::invalid_argument>("the tree is nested deeper than the limit of ", kMaxNesting);
    }
    if (const Tree::List* items = items_of(tree)) {
      for (std::size_t i = 0; i < items->size(); ++i)
        descend(std::to_string(i), (*items)[i], depth);
      return;
    }
    const auto& dict = tree.get<Tree::Dict>();
    check_keys(dict);
    for (const auto& [key, value] : dict) descend(key_text(key), value, depth);
  }

 private:
  void descend(std::string_view key, const Tree& child, int depth) {
    const std::size_t length = name_.size();
    if (depth > 0) name_ += '.';
    name_ += key;
    enter(child, depth + 1);
    name_.resize(length);
  }

  /// Rejects a repeated key. A dict that holds only leaves is skipped, because there a repeated key
  /// shows up as a repeated dotted name.
  void check_keys(const Tree::Dict& dict) const {
    if (std::ranges::none_of(dict, [](const auto& item) { return is_container(item.second); })) {
      return;
    }
    std::set<std::pair<bool, std::string>> seen;
    for (const auto& [key, value] : dict) {
      if (!seen.emplace(key.get_if<std::string>() != nullptr, key_text(key)).second) {
        fail<std::invalid_argument>("the dict ", in_quotes(name_), " has the key ",
                                    in_quotes(key_text(key)), " twice");
      }
    }
  }

  FunctionRef<void(const std::string&, const Tree&)> visit_;
  std::string name_;
  std::size_t name_bytes_ = 0;
};

}  // namespace

const Tree::List* items_of(const Tree& tree) {
  const auto* tuple = tree.get_if<Tree::Tuple>();
  return tuple != nullptr ? &tuple->items : tree.get_if<Tree::List>();
}

void check_shards(const Tree::Shards& shards, std::string_view name) {
  for (const auto& [local, shape, offset] : shards) {
    try {
      check_box(shape, {0, offset, local.shape()});
    } catch (const std::invalid_argument& error) {
      fail<std::invalid_argument>(in_quotes(name), ": ", error.what());
    }
    if (shape != shards.front().shape || local.dtype() != shards.front().local.dtype()) {
      fail<std::invalid_argument>("the shards of ", in_quotes(name),
                                  " disagree on its shape or dtype");
    }
  }
}

std::string key_text(const Tree& key) {
  if (const auto* text = key.get_if<std::string>()) return *text;
  if (const auto* number = key.get_if<std::int64_t>()) return std::to_string(*number);
  if (const auto* big = key.get_if<Tree::BigInteger>()) return big->hex;
  fail<TypeError>("a dict's key must be a string or an integer");
}

void for_each_leaf(const Tree& tree, FunctionRef<void(const std::string&, const Tree&)> visit) {
  Walk(visit).enter(tree, 0);
}

Tree replace_leaves(const Tree& tree, FunctionRef<Tree(const Tree&)> replace) {
  if (const auto* dict = tree.get_if<Tree::Dict>()) {
    Tree::Dict replaced;
    replaced.reserve(dict->size());
    for (const auto& [key, value] : *dict)
      replaced.emplace_back(key, replace_leaves(value, replace));
    return replaced;
  }
  const Tree::List* items = items_of(tree);
  if (items == nullptr) return replace(tree);
  Tree::List replaced;
  replaced.reserve(items->size());
  for (const Tree& item : *items) replaced.push_back(replace_leaves(item, replace));
  if (tree.get_if<Tree::Tuple>() != nullptr) return Tree::Tuple{std::move(replaced)};
  return replaced;
}

Tree replace_arrays(const Tree& tree, FunctionRef<Array(const Array&)> replace) {
  return replace_leaves(tree, [&](const Tree& leaf) -> Tree {
    if (const auto* array = leaf.get_if<Array>()) return replace(*array);
    if (leaf.get_if<Tree::Shards>() == nullptr) return leaf;
    Tree::Shards shards = leaf.get<Tree::Shards>();
    for (Shard& shard : shards) shard.local = replace(shard.local);
    return shards;
  });
}

std::optional<std::string_view> find_repeat(std::span<const std::string_view> names) {
  // Sorting by hash rarely has to compare the strings, and unlike a hash set it is cache-friendly.
  std::vector<std::pair<std::size_t, std::string_view>> sorted;
  sorted.reserve(names.size());
  for (const std::string_view name : names) {
    sorted.emplace_back(std::hash<std::string_view>()(name), name);
  }
  std::ranges::sort(sorted);
  const auto repeat = std::ranges::adjacent_find(sorted);
  return repeat != sorted.end() ? std::optional(repeat->second) : std::nullopt;
}

std::string in_quotes(std::string_view name) {
  constexpr std::size_t kMaxShown = 300;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "'";
  for (std::size_t i = 0; i < name.size(); ++i) {
    auto byte = static_cast<unsigned char>(name[i]);
    const bool inside_character = (byte & 0xC0) == 0x80 && i < kMaxShown + 4;
    if (i >= kMaxShown && !inside_character) return text + "...'";
    // U+0080 to U+009F are control characters too.
    const bool is_high_control = byte == 0xC2 && i + 1 < name.size() &&
                                 (static_cast<unsigned char>(name[i + 1]) & 0xE0) == 0x80;
    if (is_high_control) byte = name[++i];
    if (byte < 0x20 || byte == 0x7F || is_high_control) {
      text += concat("\\x", kDigits[byte >> 4], kDigits[byte & 0xF]);
    } else {
      text += name[i];
    }
  }
  return text + "'";
}

}  // namespace devferry::detail

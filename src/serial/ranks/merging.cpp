#include "serial/ranks/merging.hpp"

#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "serial/format/leaves.hpp"
#include "serial/format/tree_writer.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// Equal for nodes that can be merged. Values are compared as a file has them, so NaN equals NaN.
std::string form_of(const Tree& node) {
  if (node.get_if<Tree::Dict>() != nullptr) return "dict";
  if (const Tree::List* items = items_of(node)) return concat("items ", items->size());
  std::string json;
  TreeWriter writer(json);
  writer.put_values("", node);
  writer.put_dtypes();
  return json;
}

class Merger {
 public:
  explicit Merger(OnConflict on_conflict) : on_conflict_(on_conflict) {}

  Tree merge(std::vector<RankTree> nodes, const std::string& name) const {
    std::erase_if(nodes, [](const RankTree& node) { return node.tree->get_if<std::nullptr_t>(); });
    if (nodes.empty()) return nullptr;
    const RankTree first = nodes.front();
    if (nodes.size() == 1) return *first.tree;
    const std::string form = form_of(*first.tree);
    std::erase_if(nodes, [&](const RankTree& node) {
      if (form_of(*node.tree) == form) return false;
      if (on_conflict_ == OnConflict::Refuse) refuse_differing(name, first.rank, node.rank);
      return true;
    });
    if (first.tree->get_if<Tree::Dict>() != nullptr) return merge_dicts(nodes, name);
    if (items_of(*first.tree) == nullptr) return *first.tree;
    Tree::List items = merge_items(nodes, name);
    if (first.tree->get_if<Tree::Tuple>() != nullptr) return Tree::Tuple{std::move(items)};
    return items;
  }

 private:
  static std::string below(const std::string& name, const Tree& key) {
    return concat(name, name.empty() ? "" : ".", key_text(key));
  }

  Tree::Dict merge_dicts(const std::vector<RankTree>& nodes, const std::string& name) const {
    Tree::Dict merged;
    std::vector<std::vector<RankTree>> children;
    std::unordered_map<std::string, std::size_t> numbers;
    for (const auto& [rank, node] : nodes) {
      for (const auto& [key, child] : node->get<Tree::Dict>()) {
        const auto [number, is_new] = numbers.try_emplace(key_text(key), merged.size());
        if (is_new) {
          merged.emplace_back(key, nullptr);
          children.emplace_back();
        }
        children[number->second].push_back({rank, &child});
      }
    }
    for (std::size_t i = 0; i < merged.size(); ++i) {
      merged[i].second = merge(std::move(children[i]), below(name, merged[i].first));
    }
    return merged;
  }

  Tree::List merge_items(const std::vector<RankTree>& nodes, const std::string& name) const {
    Tree::List merged;
    for (std::size_t i = 0; i < items_of(*nodes.front().tree)->size(); ++i) {
      std::vector<RankTree> children = nodes;
      for (RankTree& child : children) child.tree = &(*items_of(*child.tree))[i];
      merged.push_back(merge(std::move(children), below(name, i)));
    }
    return merged;
  }

  OnConflict on_conflict_;
};

}  // namespace

Tree merge_trees(std::span<const RankTree> trees, OnConflict on_conflict) {
  return Merger(on_conflict).merge({trees.begin(), trees.end()}, "");
}

void refuse_differing(std::string_view name, std::size_t rank, std::size_t other_rank) {
  fail<std::invalid_argument>(
      "cannot save ", name.empty() ? "the tree" : in_quotes(name), ": it differs between ranks ",
      rank, " and ", other_rank, ", and only one could be kept; wrap parts of an array in Shard, ",
      "put each rank's own value under a key of its own, or give None on all ranks but one");
}

}  // namespace devferry::detail

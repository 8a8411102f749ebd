#include "serial/selection.hpp"

#include <stdexcept>
#include <utility>

#include "serial/format/leaves.hpp"

namespace devferry::detail {
namespace {

using Names = std::set<std::string, std::less<>>;

/// Calls `visit` with each of `names` that includes `name`.
void for_each_match(const Names& names, std::string_view name,
                    FunctionRef<void(const std::string&)> visit) {
  for (std::size_t end = 0;; end = name.find('.', end + 1)) {
    if (const auto found = names.find(name.substr(0, end)); found != names.end()) visit(*found);
    if (end == std::string_view::npos) return;
  }
}

class Pruner {
 public:
  Pruner(const Names& names, const std::vector<StoredLeaf>& leaves)
      : names_(names), unmatched_(names), cursor_(leaves) {}

  /// Returns nothing if no part of `node` is selected.
  std::optional<Tree> prune(const Tree& node, const std::string& name, bool is_root) {
    bool is_selected = false;
    for_each_match(names_, name, [&](const std::string& match) {
      is_selected = true;
      unmatched_.erase(match);
    });
    const Tree::List* items = items_of(node);
    const auto* dict = node.get_if<Tree::Dict>();
    if (items == nullptr && dict == nullptr) return prune_leaf(node, is_selected);

    Tree::Dict kept;
    const auto add = [&](const Tree& key, const Tree& child) {
      if (auto part = prune(child, concat(name, is_root ? "" : ".", key_text(key)), false)) {
        kept.emplace_back(key, *std::move(part));
      }
    };
    if (dict != nullptr) {
      for (const auto& [key, child] : *dict) add(key, child);
    } else {
      for (std::size_t i = 0; i < items->size(); ++i) add(i, (*items)[i]);
    }
    if (kept.empty() && !is_selected) return std::nullopt;
    if (dict != nullptr || kept.size() < items->size()) return kept;
    Tree::List list;
    for (auto& [index, child] : kept) list.push_back(std::move(child));
    return node.get_if<Tree::Tuple>() != nullptr ? Tree(Tree::Tuple{std::move(list)})
                                                 : Tree(std::move(list));
  }

  std::vector<StoredLeaf> finish() && {
    if (unmatched_.empty()) return std::move(kept_leaves_);
    std::string list;
    for (const std::string& name : unmatched_)
      list += concat(list.empty() ? "" : ", ", in_quotes(name));
    fail<std::invalid_argument>("select: the checkpoint has nothing named ", list,
                                "; `devferry inspect` shows what it has");
  }

 private:
  std::optional<Tree> prune_leaf(const Tree& leaf, bool is_selected) {
    const StoredLeaf* stored = cursor_.next();
    if (!is_selected) return std::nullopt;
    if (stored != nullptr) kept_leaves_.emplace_back(*stored).ordinal = kept_count_;
    ++kept_count_;
    return leaf;
  }

  const Names& names_;
  Names unmatched_;
  LeafCursor cursor_;
  std::vector<StoredLeaf> kept_leaves_;
  std::size_t kept_count_ = 0;
};

}  // namespace

Selection::Selection(const std::optional<std::vector<std::string>>& names) {
  if (!names) return;
  names_.emplace();
  for (const std::string& name : *names)
    names_->emplace(name, 0, name.size() - (name.ends_with('.') ? 1 : 0));
}

bool Selection::includes(std::string_view name) const {
  bool is_included = !names_;
  if (names_)
    for_each_match(*names_, name, [&](const std::string& /*match*/) { is_included = true; });
  return is_included;
}

void Selection::prune(Contents& contents) const {
  if (!names_) return;
  Pruner pruner(*names_, contents.leaves);
  contents.tree = pruner.prune(contents.tree, "", true).value_or(Tree::Dict());
  contents.leaves = std::move(pruner).finish();
}

}  // namespace devferry::detail

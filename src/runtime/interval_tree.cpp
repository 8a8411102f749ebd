#include "runtime/interval_tree.hpp"

#include <algorithm>
#include <tuple>

namespace devferry::detail {
namespace {

auto key_of(const IntervalTree::Entry& entry) {
  return std::tuple(entry.range.begin, entry.range.end, entry.number);
}

}  // namespace

SmallVector<ByteRange, 2> outside(ByteRange whole, ByteRange hole) {
  SmallVector<ByteRange, 2> parts;
  if (whole.begin < hole.begin) parts.push_back({whole.begin, hole.begin});
  if (hole.end < whole.end) parts.push_back({hole.end, whole.end});
  return parts;
}

void IntervalTree::Node::summarize() {
  highest_end = entry.range.end;
  highest_number = entry.number;
  for (const Node* child : {left.get(), right.get()}) {
    if (child == nullptr) continue;
    highest_end = std::max(highest_end, child->highest_end);
    highest_number = std::max(highest_number, child->highest_number);
  }
}

void IntervalTree::insert(const Entry& entry) {
  insert(root_, std::make_unique<Node>(Node{entry, static_cast<std::uint32_t>(random_())}));
  ++size_;
}

void IntervalTree::insert(Link& tree, Link node) {
  if (tree && tree->priority >= node->priority) {
    Link& side = key_of(node->entry) < key_of(tree->entry) ? tree->left : tree->right;
    insert(side, std::move(node));
  } else {
    std::tie(node->left, node->right) = split(std::move(tree), node->entry);
    tree = std::move(node);
  }
  tree->summarize();
}

void IntervalTree::erase(const Entry& entry) {
  erase(root_, entry);
  --size_;
}

void IntervalTree::erase(Link& tree, const Entry& entry) {
  if (key_of(entry) == key_of(tree->entry)) {
    tree = join(std::move(tree->left), std::move(tree->right));
    return;
  }
  erase(key_of(entry) < key_of(tree->entry) ? tree->left : tree->right, entry);
  tree->summarize();
}

std::pair<IntervalTree::Link, IntervalTree::Link> IntervalTree::split(Link tree,
                                                                      const Entry& first_of_right) {
  if (!tree) return {};
  const bool goes_left = key_of(tree->entry) < key_of(first_of_right);
  Link& inner = goes_left ? tree->right : tree->left;
  auto [left, right] = split(std::move(inner), first_of_right);
  Link& own_side = goes_left ? left : right;
  inner = std::move(own_side);
  tree->summarize();
  own_side = std::move(tree);
  return {std::move(left), std::move(right)};
}

IntervalTree::Link IntervalTree::join(Link left, Link right) {
  if (!left) return right;
  if (!right) return left;
  if (left->priority >= right->priority) {
    left->right = join(std::move(left->right), std::move(right));
    left->summarize();
    return left;
  }
  right->left = join(std::move(left), std::move(right->left));
  right->summarize();
  return right;
}

bool IntervalTree::any_of(ByteRange range, FunctionRef<bool(const Entry&)> is_wanted) const {
  return range.begin < range.end && any_of(root_.get(), range, is_wanted);
}

bool IntervalTree::any_of(const Node* tree, ByteRange range,
                          FunctionRef<bool(const Entry&)> is_wanted) {
  for (; tree != nullptr && tree->highest_end > range.begin; tree = tree->right.get()) {
    if (any_of(tree->left.get(), range, is_wanted)) return true;
    if (tree->entry.range.begin >= range.end) break;
    if (tree->entry.range.end > range.begin && is_wanted(tree->entry)) return true;
  }
  return false;
}

std::vector<IntervalTree::Entry> IntervalTree::overlapping(ByteRange range) const {
  std::vector<Entry> found;
  any_of(range, [&](const Entry& entry) {
    found.push_back(entry);
    return false;
  });
  return found;
}

std::uint64_t IntervalTree::highest_number(ByteRange range) const {
  std::uint64_t highest = 0;
  if (range.begin < range.end) raise_to_highest(root_.get(), range, highest);
  return highest;
}

void IntervalTree::raise_to_highest(const Node* tree, ByteRange range, std::uint64_t& highest) {
  if (tree == nullptr || tree->highest_number <= highest || tree->highest_end <= range.begin) {
    return;
  }
  if (tree->entry.range.intersects(range)) highest = std::max(highest, tree->entry.number);
  const Node* first = tree->left.get();
  const Node* second = tree->entry.range.begin < range.end ? tree->right.get() : nullptr;
  // Search the subtree with the higher number first, so that the other can usually be skipped.
  if (first != nullptr && second != nullptr && second->highest_number > first->highest_number) {
    std::swap(first, second);
  }
  raise_to_highest(first, range, highest);
  raise_to_highest(second, range, highest);
}

}  // namespace devferry::detail

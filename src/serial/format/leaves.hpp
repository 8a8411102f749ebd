#pragma once

// The leaves of a tree, and their dotted names.

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "devferry/tree.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// The maximum nesting depth of containers.
inline constexpr int kMaxNesting = 100;

/// The items of a list or a tuple. Null for any other node.
const Tree::List* items_of(const Tree& tree);

/// Whether a leaf is an array, shards of one, or a kernel.
inline bool is_stored_as_tensor(const Tree& leaf) {
  return leaf.get_if<Array>() != nullptr || leaf.get_if<Tree::Shards>() != nullptr ||
         leaf.get_if<Tree::Code>() != nullptr;
}

/// Throws `std::invalid_argument` unless the shards agree on their array and lie within it.
void check_shards(const Tree::Shards& shards, std::string_view name);

/// The text of a key in a dotted name. Throws `TypeError` unless the key is a string or an integer.
std::string key_text(const Tree& key);

/// Calls `visit` with each leaf and its dotted name, in order. Throws `TypeError` for a key of the
/// wrong type, and `std::invalid_argument` for a repeated key or a tree that is too deep or too
/// large.
void for_each_leaf(const Tree& tree, FunctionRef<void(const std::string&, const Tree&)> visit);

/// The same containers, with the leaves that `replace` returns. It is called once for each, in
/// order.
Tree replace_leaves(const Tree& tree, FunctionRef<Tree(const Tree&)> replace);

/// The same tree, with what `replace` returns for each array and for the local part of each shard.
Tree replace_arrays(const Tree& tree, FunctionRef<Array(const Array&)> replace);

/// One of `names` that occurs twice, if any does.
std::optional<std::string_view> find_repeat(std::span<const std::string_view> names);

/// Formats a name for an error message: quoted, with control characters escaped, and truncated if
/// it is long.
std::string in_quotes(std::string_view name);

}  // namespace devferry::detail

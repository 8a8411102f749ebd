#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

#include "devferry/checkpoint.hpp"
#include "runtime/placing.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/local_store.hpp"
#include "serial/packing/aliasing.hpp"
#include "serial/restore.hpp"

namespace devferry {
namespace detail {
namespace {

/// Fills the arrays of `target`, and returns it with the file's other leaves.
Tree fill_target(Restore& restore, const Tree& target, std::string_view operation,
                 const Progress& progress) {
  std::vector<const Restore::Match*> matches;
  for_each_leaf(target, [&](const std::string& name, const Tree& leaf) {
    const auto* array = leaf.get_if<Array>();
    if (array != nullptr) restore.fill(name, *array, false);
    const auto* shards = leaf.get_if<Tree::Shards>();
    if (shards != nullptr) {
      check_shards(*shards, name);
      restore.take(name);
      for (const auto& [local, shape, offset] : *shards)
        restore.fill(name, local, false, Window{shape, offset});
    }
    const bool is_filled = array != nullptr || shards != nullptr;
    const Restore::Match* match = matches.emplace_back(is_filled ? nullptr : restore.take(name));
    if (match != nullptr && match->stored != nullptr &&
        match->stored->role == StoredLeaf::Role::Array) {
      restore.add_mismatch(name, "is an array in the checkpoint, but not in the target", true);
    }
  });
  restore.check(operation);
  auto next = matches.begin();
  Tree filled = replace_leaves(target, [&](const Tree& leaf) -> Tree {
    const Restore::Match* match = *next++;
    if (match == nullptr) return leaf;
    return match->stored != nullptr ? restore.read_code(*match->stored) : *match->value;
  });
  restore.run(progress);
  return filled;
}

/// The template, with new memory for each selected array. Equal arrays stay tied.
Tree allocate_like(const Tree& like, const Selection& selection, const Placement& placement) {
  std::vector<bool> selected;
  for_each_leaf(like, [&](const std::string& name, const Tree& /*leaf*/) {
    selected.push_back(selection.includes(name));
  });
  std::map<ArrayIdentity, Array> made;
  auto is_selected = selected.begin();
  const auto allocate_one = [&](const Array& array) {
    ArrayIdentity identity = identity_of(array);
    if (const auto twin = made.find(identity); twin != made.end()) return twin->second;
    const Layout layout = array.layout().compacted(Order::Keep);
    Array fresh(allocate(layout.nbytes(), 0, placement, &array.buffer()), array.dtype(), layout);
    made.emplace(std::move(identity), fresh);
    return fresh;
  };
  return replace_leaves(like, [&](const Tree& leaf) {
    return *is_selected++ ? replace_arrays(leaf, allocate_one) : leaf;
  });
}

}  // namespace
}  // namespace detail

Tree load(Store& store, const std::filesystem::path& path, const LoadOptions& options) {
  using namespace detail;
  if (options.like && (options.dtype || options.mmap)) {
    fail<std::invalid_argument>(
        "load: like decides each array's type and memory, so it takes no dtype or mmap");
  }
  Restore restore(store, path,
                  {options.select, options.verify, options.trust_code, Casting::SameKind});
  if (!options.like) return restore.load(options);
  return fill_target(restore, allocate_like(*options.like, restore.selection(), options.placement),
                     "load", options.progress);
}

Tree load(const std::filesystem::path& path, const LoadOptions& options) {
  return load(detail::local_store(), path, options);
}

Tree load_into(Store& store, const std::filesystem::path& path, const Tree& target,
               const LoadIntoOptions& options) {
  detail::Restore restore(
      store, path,
      {options.select, options.verify, options.trust_code, options.casting, options.strict});
  return detail::fill_target(restore, target, "load_into", options.progress);
}

Tree load_into(const std::filesystem::path& path, const Tree& target,
               const LoadIntoOptions& options) {
  return load_into(detail::local_store(), path, target, options);
}

}  // namespace devferry

#include "serial/restore.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>
#include <utility>

#include "array/route.hpp"
#include "devferry/error.hpp"
#include "hostcopy/pages.hpp"
#include "layout/casting.hpp"
#include "runtime/device_state.hpp"
#include "runtime/placing.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/assembly.hpp"
#include "serial/packing/aliasing.hpp"
#include "serial/packing/packer.hpp"

namespace devferry::detail {
namespace {

constexpr std::string_view kNotInFile = "is not in the checkpoint";

/// Whether checksums show that two arrays have different values.
bool are_known_to_differ(const OpenFiles& files, const StoredLeaf& a, const StoredLeaf& b) {
  const ShardFile& first = *files.shards[a.shard];
  const ShardFile& second = *files.shards[b.shard];
  if (first.assembly && second.assembly)
    return a.tensor != b.tensor && first.assembly->are_known_to_differ(a.tensor, b.tensor);
  return differ_by_checksums(first, a, second, b);
}

/// Nothing if `casting` allows it.
std::optional<std::string> why_not_cast(const DType& dst, const DType& stored, Casting casting) {
  const auto allows = [&](Casting rule) {
    if (dst.matches(stored)) return rule != Casting::No || dst == stored;
    return find_conversion(dst, stored, rule).has_value();
  };
  if (allows(casting)) return std::nullopt;
  std::string reason =
      concat("has dtype ", stored.name(), " in the checkpoint, but ", dst.name(), " in the target");
  if (dst.matches(stored)) return reason + ", in another byte order";
  for (const Casting rule : {Casting::Safe, Casting::SameKind, Casting::Unsafe}) {
    if (allows(rule))
      return concat(reason, "; load_into converts it with casting='", name_of(rule), "'");
  }
  return reason;
}

}  // namespace

Restore::Restore(Store& store, const std::filesystem::path& path, const RestoreOptions& options)
    : options_(options),
      selection_(options.select),
      files_(open_files(store, path, options.verify)),
      mappings_(files_.shards.size()) {
  selection_.prune(files_.contents);
}

void Restore::plan(std::vector<std::size_t> leaves, ArrayForm form,
                   FunctionRef<void(Allocation)> visit) const {
  if (form.maps && form.floats) {
    fail<std::invalid_argument>("load: mmap=True gives the file's own bytes, so it takes no dtype");
  }
  for (const std::shared_ptr<const ShardFile>& shard :
       form.maps ? files_.all_files() : ShardFiles()) {
    if (shard->file.local() != nullptr) continue;
    fail<std::invalid_argument>("load: mmap=True needs the path of a local file, not ",
                                in_quotes(shard->file.path().native()));
  }
  const auto is_array = [](const StoredLeaf& leaf) { return leaf.role == StoredLeaf::Role::Array; };
  form.is_partial = !selection_.is_everything() ||
                    std::ssize(leaves) < std::ranges::count_if(files_.contents.leaves, is_array);
  plan_allocations(files_, std::move(leaves), form, visit);
}

void Restore::fill(const Allocation& allocation, const Buffer& buffer) {
  after_padding(buffer, allocation.filled.offset());
  if (buffer.memory()->is_imported && buffer.device().state().is_cpu()) {
    hostcopy::prefer_huge_pages(address_of(buffer), buffer.nbytes());
  }
  reads_.push_back({files_.shards[allocation.shard].get(), allocation.tensor,
                    allocation.stored_dtype, allocation.stored,
                    Array(buffer, allocation.dtype, allocation.filled), true});
}

Buffer Restore::map(const Allocation& allocation, bool copy_on_write) {
  const ShardFile& shard = *files_.shards[allocation.shard];
  std::optional<Buffer>& mapping = mappings_[allocation.shard];
  if (!mapping) mapping = shard.file.local()->map(copy_on_write);
  if (shard.header.block_bytes > 0) {
    reads_.push_back({&shard, allocation.tensor, allocation.stored_dtype, allocation.stored});
  }
  const std::int64_t start = shard.header.tensors[allocation.tensor].bytes.begin;
  return sub_buffer(*mapping, start + allocation.stored.offset(), allocation.nbytes());
}

Tree Restore::load(const LoadOptions& options) {
  const Placement& placement = options.placement;
  if (options.mmap &&
      (placement.allocator || placement.kind.value_or(MemoryKind::Device) != MemoryKind::Device ||
       ((placement.device || placement.queue) && !resolve_device(placement).state().is_cpu()))) {
    fail<std::invalid_argument>(
        "load: mmap=True gives cpu arrays over the file, so it takes no other placement");
  }
  const std::vector<StoredLeaf>& leaves = files_.contents.leaves;
  std::vector<Tree> loaded(leaves.size());
  std::vector<std::size_t> arrays;
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    if (leaves[i].role == StoredLeaf::Role::Array) {
      arrays.push_back(i);
    } else {
      loaded[i] = read_code(leaves[i]);
    }
  }
  std::set<std::string> warned;
  const std::function warn_once = [&](const std::string& warning) {
    if (options.warn && warned.insert(warning).second) options.warn(warning);
  };
  reads_.reserve(arrays.size());
  plan(std::move(arrays), {.floats = options.dtype, .maps = options.mmap},
       [&](Allocation allocation) {
         const Buffer buffer = allocation.is_mapped ? map(allocation, false)
                                                    : files_.shards[allocation.shard]->allocate(
                                                          allocation.tensor, allocation.nbytes(),
                                                          placement, warn_once);
         if (!allocation.is_mapped) fill(allocation, buffer);
         for (auto& [leaf, dtype, layout] : allocation.arrays)
           loaded[leaf] = Array(buffer, std::move(dtype), std::move(layout));
       });
  run(options.progress);

  LeafCursor cursor(leaves);
  return replace_leaves(files_.contents.tree, [&](const Tree& value) {
    const StoredLeaf* stored = cursor.next();
    return stored != nullptr ? Tree(std::move(loaded[stored - leaves.data()])) : value;
  });
}

Tree::Code Restore::read_code(const StoredLeaf& leaf) const {
  const ShardFile& shard = *files_.shards[leaf.shard];
  if (!options_.trust_code) {
    shard.file.refuse(
        concat(in_quotes(leaf.name), " is a kernel, which can run any code; ",
               "pass trust_code=True if you trust the file, or read its arrays with `open`"));
  }
  Tree::Code code{std::string(leaf.layout.nbytes(), '\0')};
  const Array bytes(Buffer::wrap(std::as_writable_bytes(std::span(code.bytes))));
  read_all({{&shard, leaf.tensor, bytes.dtype(), bytes.layout(), bytes, true}}, nullptr);
  return code;
}

void Restore::index_names() {
  if (!matches_.empty()) return;
  LeafCursor cursor(files_.contents.leaves);
  for_each_leaf(files_.contents.tree, [&](const std::string& name, const Tree& value) {
    matches_.emplace_back(name, Match{&value, cursor.next()});
  });
  by_name_.reserve(matches_.size());
  for (auto& [name, match] : matches_) by_name_.emplace(name, &match);
}

Restore::Match* Restore::find(std::string_view name) {
  index_names();
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return nullptr;
  found->second->is_taken = true;
  return found->second;
}

const Restore::Match* Restore::take(std::string_view name) {
  const Match* match = find(name);
  if (match == nullptr && options_.strict && selection_.includes(name))
    add_mismatch(name, kNotInFile, false);
  return match;
}

bool Restore::fill(std::string_view name, const Array& dst, bool is_fresh,
                   const std::optional<Window>& window) {
  const Match* match = find(name);
  if (match == nullptr) {
    if (options_.strict && selection_.includes(name))
      unmatched_.push_back({std::string(name), dst});
    return false;
  }
  const StoredLeaf* leaf = match->stored;
  if (!is_fresh) matched_.push_back({leaf, dst});
  if (leaf == nullptr || leaf->role != StoredLeaf::Role::Array) {
    add_mismatch(name, "is an array in the target, but not in the checkpoint", true);
    return false;
  }
  const std::size_t known = mismatches_.size();
  const Dims& shape = window ? window->whole_shape : dst.shape();
  if (shape != leaf->layout.shape()) {
    add_mismatch(name,
                 concat("has shape ", leaf->layout.shape(), " in the checkpoint, but ", shape,
                        " in the target"),
                 false);
  }
  if (const auto reason = why_not_cast(dst.dtype(), leaf->dtype, options_.casting))
    add_mismatch(name, *reason, true);
  if (dst.buffer().readonly()) {
    add_mismatch(name, "is read-only in the target; load(path, like=target) makes new arrays",
                 false);
  }
  if (mismatches_.size() > known) return false;

  Layout stored = leaf->layout;
  if (window) {
    std::vector<Index> box;
    for (std::size_t axis = 0; axis < window->offset.size() && axis < dst.shape().size(); ++axis) {
      box.emplace_back(Slice{window->offset[axis], window->offset[axis] + dst.shape()[axis]});
    }
    stored = stored.index(box);
    if (stored.shape() != dst.shape())
      fail<std::invalid_argument>("a part of ", in_quotes(name), " lies outside it");
  }
  if (is_fresh && dst.device().state().is_cpu()) {
    hostcopy::prefer_huge_pages(address_of(dst.buffer()), dst.buffer().nbytes());
  }
  reads_.push_back({files_.shards[leaf->shard].get(), leaf->tensor, leaf->dtype, std::move(stored),
                    dst, is_fresh});
  return true;
}

void Restore::add_mismatch(std::string_view name, std::string_view reason, bool is_of_type) {
  std::string text = concat(in_quotes(name), ' ', reason);
  if (mismatches_.empty() || mismatches_.back() != text) mismatches_.push_back(std::move(text));
  are_all_of_type_ = are_all_of_type_ && is_of_type;
}

void Restore::check_ties() {
  std::map<ArrayIdentity, const StoredLeaf*> filled;
  for (const auto& [leaf, dst] : matched_) {
    if (dst.layout().size() == 0) continue;
    const StoredLeaf* first = filled.try_emplace(identity_of(dst), leaf).first->second;
    if (first != leaf && first != nullptr && leaf != nullptr &&
        are_known_to_differ(files_, *first, *leaf)) {
      add_mismatch(leaf->name,
                   concat("is the same memory as ", in_quotes(first->name),
                          " in the target, but has other values in the checkpoint"),
                   false);
    }
  }
  // Other programs store tied weights under one of their names only.
  for (const auto& [name, dst] : unmatched_) {
    if (!filled.contains(identity_of(dst))) add_mismatch(name, kNotInFile, false);
  }
}

void Restore::check(std::string_view operation) {
  check_ties();
  index_names();
  for (const auto& [name, match] : matches_) {
    if (!match.is_taken && options_.strict) add_mismatch(name, "is not in the target", false);
  }
  if (mismatches_.empty()) return;
  std::string text =
      concat(operation, ": the checkpoint does not fit the target, so nothing was written:");
  for (const std::string& mismatch : mismatches_) text += "\n  " + mismatch;
  if (are_all_of_type_) throw TypeError(text);
  throw std::invalid_argument(text);
}

void Restore::run(const Progress& progress) {
  matched_.clear();
  read_all(std::exchange(reads_, {}), progress);
}

}  // namespace devferry::detail

#include "serial/export.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/registry.hpp"
#include "serial/allocations.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/folder_writer.hpp"
#include "serial/io/model_folder.hpp"
#include "serial/io/reader.hpp"
#include "serial/io/writer.hpp"
#include "serial/packing/transfers.hpp"
#include "serial/selection.hpp"

namespace devferry::detail {
namespace {

/// The largest element that safetensors has. Its tensors start on multiples of their element's
/// size.
constexpr std::int64_t kWidestElement = 8;

/// One tensor to write.
struct Output {
  const StoredLeaf* leaf;
  DType dtype;
  PlannedTensor tensor;
};

/// Whether the tree has a container at the dotted name. Below the root, the start of a dotted key
/// counts too, such as the "module" that a wrapper adds to a state dict. At the root it does not,
/// since the keys of a plain file are the very names that its readers expect.
bool is_branch(const Tree& node, std::string_view name, bool is_root = true) {
  const auto leads_there = [&](const std::string& key, const Tree& child) {
    if (name == key) return items_of(child) != nullptr || child.get_if<Tree::Dict>() != nullptr;
    if (!is_root && key.starts_with(concat(name, '.'))) return true;
    return name.starts_with(key + '.') && is_branch(child, name.substr(key.size() + 1), false);
  };
  if (const auto* dict = node.get_if<Tree::Dict>()) {
    return std::ranges::any_of(
        *dict, [&](const auto& item) { return leads_there(key_text(item.first), item.second); });
  }
  const Tree::List* items = items_of(node);
  for (std::size_t i = 0; items != nullptr && i < items->size(); ++i) {
    if (leads_there(std::to_string(i), (*items)[i])) return true;
  }
  return false;
}

std::size_t prefix_length(const Tree& tree, const ExportOptions& options) {
  if (!options.select || options.select->size() != 1) return 0;
  std::string_view name = options.select->front();
  if (name.ends_with('.')) name.remove_suffix(1);
  return is_branch(tree, name) ? name.size() + 1 : 0;
}

Output plan_output(const OpenFiles& files, const StoredLeaf& leaf, std::string name,
                   const ExportOptions& options) {
  DType dtype = converted_type(leaf, options.dtype).native();
  const StandardType* type = find_tensor_type(dtype);
  Dims shape = leaf.layout.shape();
  if (const StoredTensor& stored = files.shards[leaf.shard]->header.tensors[leaf.tensor];
      stored.type->dtype() == nullptr) {
    type = stored.type;
    shape = stored.shape;
  }
  if (type == nullptr || name == kMetadataKey) {
    fail<TypeError>("cannot export ", in_quotes(leaf.name), ": safetensors ",
                    type == nullptr ? "has no dtype " + dtype.name() : "reserves its name",
                    "; select the other arrays");
  }
  const ByteRange bytes{0, checked_mul(leaf.layout.size(), dtype.itemsize())};
  return {
      &leaf, std::move(dtype), {std::move(name), type->safetensors_code, std::move(shape), bytes}};
}

/// Reads the bytes `range` of the file that holds `outputs`. `places` has their ranges in it.
Array fetch(const OpenFiles& files, std::span<const Output> outputs,
            std::span<const ByteRange> places, ByteRange range) {
  const ByteRange whole{range.begin / kWidestElement * kWidestElement,
                        round_up(range.end, kWidestElement)};
  const Buffer buffer = allocate_buffer(cpu_device(), whole.size(), MemoryKind::Device);
  std::vector<Read> reads;
  for (auto place = std::ranges::upper_bound(places, whole.begin, {}, &ByteRange::end);
       place != places.end() && place->begin < whole.end; ++place) {
    const Output& output = outputs[place - places.begin()];
    const StoredLeaf& leaf = *output.leaf;
    const std::int64_t item = output.dtype.itemsize();
    const ByteRange part{std::max(place->begin, whole.begin), std::min(place->end, whole.end)};
    std::int64_t offset = part.begin - whole.begin;
    const ByteRange elements{(part.begin - place->begin) / item, (part.end - place->begin) / item};
    for_each_box(leaf.layout, elements, [&](Layout box) {
      const Array dst(buffer, output.dtype, Layout::compact(box.shape(), item).shifted(offset));
      offset += dst.layout().nbytes();
      reads.push_back(
          {files.shards[leaf.shard].get(), leaf.tensor, leaf.dtype, std::move(box), dst, true});
    });
  }
  read_all(std::move(reads), nullptr);
  return Array(sub_buffer(buffer, range.begin - whole.begin, range.size()));
}

PlannedFile plan_one_file(const OpenFiles& files, std::span<Output> outputs) {
  // The format allows no padding, so tensors stay aligned only if the widest types come first.
  std::ranges::stable_sort(outputs, std::greater(),
                           [](const Output& output) { return output.dtype.itemsize(); });
  std::vector<PlannedTensor> tensors;
  for (Output& output : outputs) tensors.push_back(std::move(output.tensor));
  PlannedFile plan = plan_plain_file(std::move(tensors), files.contents.metadata);
  std::vector<ByteRange> places;
  places.reserve(plan.tensors.size());
  for (const PlannedTensor& tensor : plan.tensors) places.push_back(tensor.bytes);
  plan.fetch = [&files, outputs, places = std::move(places)](ByteRange range) {
    return fetch(files, outputs, places, range);
  };
  return plan;
}

/// An export leaves things out, so it must not take the place of its source.
void refuse_overwriting(const OpenFiles& files, const std::filesystem::path& to, bool is_file) {
  for (const std::shared_ptr<const ShardFile>& shard : files.all_files()) {
    const std::filesystem::path& path = shard->file.path();
    const std::string name = path.filename();
    if (!is_file && name != kModelName && !name.starts_with("model-0")) continue;
    const std::filesystem::path rival = is_file ? to : to / name;
    std::error_code missing;
    if (shard->file.local() != nullptr ? equivalent(path, rival, missing) : path == rival) {
      fail<std::invalid_argument>("the export would replace its source, ",
                                  in_quotes(path.native()));
    }
  }
}

}  // namespace

Exported export_plain(Store& source_store, const std::filesystem::path& from, Store& store,
                      const std::filesystem::path& to, const ExportOptions& options) {
  const bool is_file = to.extension() == ".safetensors";
  if (is_file && options.max_shard_size) {
    fail<std::invalid_argument>("shards go into a folder, but ", in_quotes(to.native()),
                                " names a file");
  }
  require_float_type(options.dtype);
  OpenFiles files = open_files(source_store, from, options.verify);
  refuse_overwriting(files, to, is_file);
  Selection(options.select).prune(files.contents);
  const std::size_t prefix = prefix_length(files.contents.tree, options);

  Exported exported;
  std::vector<Output> outputs;
  std::vector<std::int64_t> sizes;
  LeafCursor cursor(files.contents.leaves);
  for_each_leaf(files.contents.tree, [&](const std::string& name, const Tree& /*value*/) {
    const StoredLeaf* stored = cursor.next();
    if (stored == nullptr || stored->role != StoredLeaf::Role::Array) {
      exported.left_out.push_back(name);
      return;
    }
    outputs.push_back(
        plan_output(files, *stored, name.substr(std::min(prefix, name.size())), options));
    sizes.push_back(outputs.back().tensor.bytes.size());
    exported.nbytes = checked_add(exported.nbytes, sizes.back());
  });
  exported.tensors = outputs.size();

  std::vector<PlannedFile> plans;
  const std::vector<std::size_t> shards =
      assign_shards(sizes, options.max_shard_size.value_or(exported.nbytes + 1));
  for (auto first = shards.begin(); first != shards.end() || plans.empty();) {
    const auto last = std::upper_bound(first, shards.end(), plans.size());
    plans.push_back(
        plan_one_file(files, std::span(outputs).subspan(first - shards.begin(), last - first)));
    first = last;
  }
  exported.files = plans.size();
  if (options.max_shard_size) {
    replace_with_shards(store, to, plans, true, options.progress);
  } else if (is_file) {
    replace_file(store, to, plans.front(), true, options.progress);
  } else {
    replace_with_one_file(store, to, plans.front(), true, options.progress);
  }
  return exported;
}

}  // namespace devferry::detail

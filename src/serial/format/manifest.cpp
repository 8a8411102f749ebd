#include "serial/format/manifest.hpp"

#include <bit>
#include <utility>

#include "devferry/error.hpp"
#include "serial/format/leaves.hpp"
#include "serial/format/tree_reader.hpp"

namespace devferry::detail {
namespace {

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
    tensor.axis_order = read_axis_order(axes);
  });
}

StoredLeaf read_view(Json body, const TreeReader& reader, const Header& header,
                     std::size_t ordinal) {
  const auto [tensor, dtype, shape, strides, offset] = body.items<5>();
  const DType& type = reader.dtype(dtype);
  StoredLeaf leaf{StoredLeaf::Role::Array, tensor.index(header.tensors.size()), type,
                  Layout(read_dims(shape), read_dims(strides), type.itemsize(), offset.integer()),
                  ordinal};
  const StoredTensor& stored = header.tensors[leaf.tensor];
  if (leaf.layout.span().begin < 0 || leaf.layout.span().end > stored.bytes.size()) {
    fail<FormatError>("a view reaches outside tensor ", in_quotes(stored.name));
  }
  return leaf;
}

}  // namespace

void read_manifest(std::string_view text, Header& header) {
  const JsonDocument document(text, kMaxTreeJsonDepth);
  const Json manifest = document.root();
  read_blocks(manifest.at("block_size"), header);
  read_places(manifest.at("places"), header);
  Contents& contents = header.contents;
  contents.leaves.reserve(header.tensors.size());
  const TreeReader reader(manifest.at("dtypes"));
  const auto read_stored = [&](std::string_view tag, Json body, std::size_t ordinal) {
    if (tag == "view") {
      contents.leaves.push_back(read_view(body, reader, header, ordinal));
    } else if (tag == "tensor" || tag == "kernel") {
      contents.leaves.push_back(whole_tensor(header, body.index(header.tensors.size()), ordinal));
      if (tag == "kernel") contents.leaves.back().role = StoredLeaf::Role::Code;
    } else {
      fail<FormatError>("a node of the tree has the unknown tag ", in_quotes(tag));
    }
  };
  contents.tree = reader.read(manifest.at("tree"), read_stored);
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

}  // namespace devferry::detail

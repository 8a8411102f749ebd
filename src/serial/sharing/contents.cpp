// A description, in the encoding of `support/fields.hpp`, is four counted lists and a string:
//
//   block     its segment's id, begin, end
//   buffer    1 + its block or 0, offset, nbytes, device, kind, readonly, alignment
//   view      its buffer, dtype, offset, and a counted list of extents and strides
//   dtype     name, itemsize, and a counted list of parts
//   metadata
//
// It is never stored, so the token's version covers it.

#include "serial/sharing/contents.hpp"

#include <cstring>
#include <map>
#include <utility>

#include "runtime/memory.hpp"
#include "runtime/registry.hpp"
#include "runtime/shareable/arena.hpp"
#include "support/crc32c.hpp"
#include "support/fields.hpp"

namespace devferry::detail {
namespace {

void put_dtype(std::string& bytes, const DType& dtype) {
  put_string(bytes, dtype.name());
  put_number(bytes, dtype.itemsize());
  put_number(bytes, dtype.parts().size());
  for (const DType::Part& part : dtype.parts()) {
    for (const std::int64_t field : {part.offset, part.size, part.word}) put_number(bytes, field);
    put_number(bytes, part.swapped ? 1 : 0);
  }
}

DType read_dtype(FieldReader& fields) {
  std::string name = fields.string();
  const std::int64_t itemsize = fields.integer();
  std::vector<DType::Part> parts(fields.number());
  for (DType::Part& part : parts) {
    part = {fields.integer(), fields.integer(), fields.integer(), fields.number() != 0};
  }
  return DType::custom(std::move(name), itemsize, std::move(parts));
}

void put_view(std::string& bytes, const PackedView& view) {
  put_number(bytes, view.storage);
  put_dtype(bytes, view.dtype);
  put_number(bytes, view.layout.offset());
  put_number(bytes, view.layout.rank());
  for (std::size_t axis = 0; axis < view.layout.rank(); ++axis) {
    put_number(bytes, view.layout.shape()[axis]);
    put_number(bytes, view.layout.strides()[axis]);
  }
}

PackedView read_view(FieldReader& fields) {
  const std::size_t buffer = fields.number();
  const DType dtype = read_dtype(fields);
  const std::int64_t offset = fields.integer();
  Dims shape;
  Dims strides;
  for (std::uint64_t left = fields.number(); left > 0; --left) {
    shape.push_back(fields.integer());
    strides.push_back(fields.integer());
  }
  return {buffer, dtype, Layout(std::move(shape), std::move(strides), dtype.itemsize(), offset)};
}

void put_buffer(std::string& bytes, const SharedBuffer& buffer) {
  put_number(bytes, buffer.block ? *buffer.block + 1 : 0);
  put_number(bytes, buffer.offset);
  put_number(bytes, buffer.nbytes);
  put_string(bytes, buffer.device);
  put_string(bytes, to_string(buffer.kind));
  put_number(bytes, buffer.readonly ? 1 : 0);
  put_number(bytes, buffer.alignment);
}

SharedBuffer read_buffer(FieldReader& fields) {
  const std::size_t block = fields.number();
  return {.block = block > 0 ? std::optional(block - 1) : std::nullopt,
          .offset = fields.integer(),
          .nbytes = fields.integer(),
          .device = fields.string(),
          .kind = parse_memory_kind(fields.string()),
          .readonly = fields.number() != 0,
          .alignment = fields.integer()};
}

}  // namespace

void write_description(SharedContents& contents) {
  std::string bytes;
  put_number(bytes, contents.blocks.size());
  for (const Hold& hold : contents.blocks) {
    put_number(bytes, hold.segment().facts().id);
    put_number(bytes, hold.block().begin);
    put_number(bytes, hold.block().end);
  }
  put_number(bytes, contents.buffers.size());
  for (const SharedBuffer& buffer : contents.buffers) put_buffer(bytes, buffer);
  put_number(bytes, contents.views.size());
  for (const PackedView& view : contents.views) put_view(bytes, view);
  put_string(bytes, contents.metadata);

  const auto nbytes = static_cast<std::int64_t>(bytes.size());
  const Region region =
      allocate_region(cpu_device(), nbytes, MemoryKind::Device, &Arena::of(cpu_device()));
  std::memcpy(region.start.address, bytes.data(), bytes.size());
  contents.description.emplace(Segment::find(region.start.address, nbytes).value().hold);
  contents.description_bytes = nbytes;
  contents.description_crc = crc32c(bytes);
}

SharedContents read_description(std::span<const Hold> segments, std::int64_t nbytes,
                                std::uint32_t crc) {
  const Hold& description = segments.front();
  const std::int64_t start = description.block().begin;
  const std::string bytes = description.segment().file().read({start, start + nbytes});
  if (crc32c(bytes) != crc) {
    fail<FormatError>("the description of a Shared has been overwritten: some process wrote past ",
                      "the end of a shared array");
  }
  std::map<std::uint64_t, const Hold*> by_id;
  for (const Hold& hold : segments) by_id[hold.segment().facts().id] = &hold;

  SharedContents contents{{}, {}, {}, {}, description.again(), nbytes, crc};
  FieldReader fields(bytes, "the description of a Shared");
  for (std::uint64_t left = fields.number(); left > 0; --left) {
    const Hold* neighbour = by_id.at(fields.number());
    contents.blocks.push_back(neighbour->beside({fields.integer(), fields.integer()}));
  }
  for (std::uint64_t left = fields.number(); left > 0; --left) {
    contents.buffers.push_back(read_buffer(fields));
  }
  for (std::uint64_t left = fields.number(); left > 0; --left) {
    contents.views.push_back(read_view(fields));
  }
  contents.metadata = fields.string();
  return contents;
}

}  // namespace devferry::detail

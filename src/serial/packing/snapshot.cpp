#include "serial/packing/snapshot.hpp"

#include <algorithm>
#include <utility>

#include "array/copying.hpp"
#include "devferry/error.hpp"
#include "runtime/placing.hpp"
#include "runtime/registry.hpp"
#include "serial/packing/transfers.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {

std::vector<StoredBuffer> describe_storages(std::span<const Array> arrays, Packing& packing) {
  std::vector<StoredBuffer> buffers;
  buffers.reserve(packing.storages.size());
  for (const Storage& storage : packing.storages) {
    buffers.push_back({.nbytes = storage.bytes.layout().nbytes(),
                       .place = saved_placement(storage.bytes.buffer())});
  }

  std::vector<AlignmentPadding> paddings(buffers.size());
  for (const PackedView& view : packing.views) {
    paddings[view.storage].include(view.dtype, view.layout);
  }
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    PackedView& view = packing.views[i];
    StoredBuffer& buffer = buffers[view.storage];
    buffer.padding_before = paddings[view.storage].nbytes();
    if (buffer.padding_before != 0) view.layout = view.layout.shifted(buffer.padding_before);
    if (arrays[i].layout().span().begin == 0 && view.layout.span().begin == 0) {
      buffer.alignment = std::max(buffer.alignment, arrays[i].buffer().alignment());
    }
  }
  return buffers;
}

Snapshot take_snapshot(std::span<const Array> arrays) {
  Packing packing = plan_packing(arrays, PackedForm::Faithful);
  std::vector<StoredBuffer> buffers = describe_storages(arrays, packing);
  std::int64_t total = 0;
  for (const StoredBuffer& buffer : buffers) total = checked_add(total, buffer.nbytes);

  Buffer payload = allocate_buffer(cpu_device(), total, MemoryKind::Device);
  std::vector<Piece> pieces;
  pieces.reserve(buffers.size());
  auto* next = static_cast<std::byte*>(payload.pointer());
  for (Storage& storage : packing.storages) {
    pieces.push_back({std::move(storage.bytes), next});
    next += pieces.back().bytes.layout().nbytes();
  }
  download(pieces);
  return {std::move(payload), std::move(buffers), std::move(packing.views)};
}

std::vector<Buffer> restore_snapshot(const Buffer& payload, std::span<const StoredBuffer> stored,
                                     const Placement& placement,
                                     std::vector<std::string>& warnings) {
  std::int64_t left = payload.nbytes();
  for (const StoredBuffer& one : stored) {
    left = one.nbytes < 0 || one.padding_before < 0 || left < 0 ? -1 : left - one.nbytes;
  }
  if (left != 0) fail<FormatError>("a Packed is damaged: its sizes do not match its payload");

  std::vector<Buffer> buffers;
  std::vector<Piece> pieces;
  std::int64_t next_offset = 0;
  for (const StoredBuffer& one : stored) {
    const std::int64_t offset = std::exchange(next_offset, next_offset + one.nbytes);
    if (!one.is_wanted) continue;
    Restored restored = allocate_saved(checked_add(one.padding_before, one.nbytes), one.alignment,
                                       placement, one.place);
    if (restored.warning && std::ranges::count(warnings, *restored.warning) == 0) {
      warnings.push_back(*std::move(restored.warning));
    }
    const Buffer target = after_padding(restored.buffer, one.padding_before);
    if (placement.queue) {
      initialize(Array(target), Array(sub_buffer(payload, offset, one.nbytes)), placement.queue);
    } else {
      pieces.push_back({Array(target), static_cast<std::byte*>(payload.pointer()) + offset});
    }
    buffers.push_back(std::move(restored.buffer));
  }
  upload(pieces);
  return buffers;
}

}  // namespace devferry::detail

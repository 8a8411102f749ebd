#include "serial/sharing/gathering.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "array/copy_batch.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/ordering.hpp"
#include "runtime/registry.hpp"
#include "runtime/shareable/arena.hpp"
#include "runtime/shareable/regions.hpp"
#include "serial/packing/aliasing.hpp"
#include "serial/packing/snapshot.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

/// What CUDA's own allocations have, and so the most that any library expects.
constexpr std::int64_t kLeastAlignment = 256;
/// Each process maps a segment where it likes, so only a page's alignment is kept.
constexpr std::int64_t kMostAlignment = 4 * kKiB;

using Indices = std::vector<std::size_t>;

/// The device on which receivers get `buffer`. Pinning does not cross processes, so pinned memory
/// arrives as ordinary host memory.
const Device& home_of(const Buffer& buffer) {
  const bool is_pinned =
      buffer.kind() == MemoryKind::Host && !buffer.device().state().info().shares_host_memory;
  return is_pinned ? cpu_device() : buffer.device();
}

/// The device whose arena takes a copy of `buffer`.
const Device& arena_device_of(const Buffer& buffer) {
  const Device& home = home_of(buffer);
  return memory_for_sharing(home, buffer.kind()) != nullptr ? home : cpu_device();
}

/// A block that is still to be allocated, and the storages that go into it.
struct NewBlock {
  Device arena_device;
  std::int64_t nbytes = 0;
  Indices storages = {};
};

/// Divides the storages among new blocks, and sets where each of `places` lies within its own.
std::vector<NewBlock> lay_out(const Packing& packing, const std::vector<StoredBuffer>& stored,
                              std::vector<SharedBuffer>& places) {
  std::vector<NewBlock> blocks;
  std::map<const DeviceState*, std::size_t> filling;  // The last block of each home.
  for (std::size_t i = 0; i < stored.size(); ++i) {
    SharedBuffer& place = places[i];
    place.nbytes = stored[i].padding_before + stored[i].nbytes;
    place.alignment = std::min(stored[i].alignment, kMostAlignment);
    const Buffer& original = packing.storages[i].bytes.buffer();
    const Device& arena = arena_device_of(original);
    if (stored[i].nbytes == 0) continue;

    const DeviceState& home = home_of(original).state();
    auto [last, needs_block] = filling.try_emplace(&home);
    if (!needs_block) {
      const std::int64_t alignment = std::max(place.alignment, kLeastAlignment);
      place.offset = round_up(blocks[last->second].nbytes, alignment);
      needs_block = place.nbytes > home.info().max_allocation - place.offset;
    }
    if (needs_block) {
      place.offset = 0;
      last->second = blocks.size();
      blocks.push_back({arena});
    }
    blocks[last->second].nbytes = place.offset + place.nbytes;
    blocks[last->second].storages.push_back(i);
  }
  return blocks;
}

class Gatherer {
 public:
  explicit Gatherer(std::span<const Array> arrays) : arrays_(arrays) {
    for (const Array& array : arrays) contents_.views.push_back({0, array.dtype(), array.layout()});
  }

  SharedContents run() && {
    Indices staying;
    Indices moving;
    std::vector<SharedBuffer> places;
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      std::optional<SharedBuffer> place = locate(arrays_[i].buffer());
      (place ? staying : moving).push_back(i);
      if (place) places.push_back(*std::move(place));
    }
    keep_in_place(staying, places);
    copy_in(moving);
    return std::move(contents_);
  }

 private:
  /// Where `buffer` lies, if that is shareable memory. The contents then hold its block.
  std::optional<SharedBuffer> locate(const Buffer& buffer) {
    if (buffer.nbytes() == 0 || address_of(buffer) == nullptr) return std::nullopt;
    std::optional<HeldBytes> found = Segment::find(address_of(buffer), buffer.nbytes());
    if (!found) return std::nullopt;
    const std::int64_t start = found->hold.block().begin;
    const auto [known, is_new] =
        blocks_.try_emplace({&found->hold.segment(), start}, contents_.blocks.size());
    if (is_new) contents_.blocks.push_back(std::move(found->hold));
    return SharedBuffer{.block = known->second,
                        .offset = found->offset - start,
                        .nbytes = buffer.nbytes(),
                        .alignment = std::min(buffer.alignment(), kMostAlignment)};
  }

  std::vector<Array> select(const Indices& indices) const {
    std::vector<Array> selected;
    selected.reserve(indices.size());
    for (const std::size_t index : indices) selected.push_back(arrays_[index]);
    return selected;
  }

  /// Makes array `index` a view of `place`. Arrays that agree on all of it share one buffer.
  void add_view(std::size_t index, SharedBuffer place, Layout layout) {
    const Buffer& original = arrays_[index].buffer();
    place.device = home_of(original).spec();
    place.kind = original.kind();
    place.readonly = original.readonly();
    const auto [known, is_new] = buffers_.try_emplace(place, contents_.buffers.size());
    if (is_new) contents_.buffers.push_back(std::move(place));
    contents_.views[index].storage = known->second;
    contents_.views[index].layout = std::move(layout);
  }

  /// Arrays that overlap get one buffer even if they were imported separately, so that PyTorch's
  /// views have one storage again.
  void keep_in_place(const Indices& indices, const std::vector<SharedBuffer>& places) {
    const std::vector<Array> arrays = select(indices);
    const std::vector<std::size_t> leaders = group_by_shared_bytes(arrays);
    std::map<std::pair<std::size_t, std::optional<std::size_t>>, SharedBuffer> hulls;
    Accesses accesses;
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const SharedBuffer& place = places[i];
      SharedBuffer& hull = hulls.try_emplace({leaders[i], place.block}, place).first->second;
      const std::int64_t end = std::max(hull.offset + hull.nbytes, place.offset + place.nbytes);
      if (place.offset < hull.offset) hull = place;
      hull.nbytes = end - hull.offset;
      accesses.push_back(Access::of(arrays[i].buffer(), arrays[i].layout(), Mode::ReadWrite));
    }
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const SharedBuffer& hull = hulls.at({leaders[i], places[i].block});
      add_view(indices[i], hull, arrays[i].layout().shifted(places[i].offset - hull.offset));
    }
    // Pending reads count too, because a receiver may write at once.
    run_blocking(accesses, [](Writing&) {});
  }

  void copy_in(const Indices& indices) {
    const std::vector<Array> arrays = select(indices);
    Packing packing = plan_packing(arrays, PackedForm::Faithful);
    const std::vector<StoredBuffer> stored = describe_storages(arrays, packing);

    std::vector<SharedBuffer> places(stored.size());
    const std::vector<NewBlock> blocks = lay_out(packing, stored, places);

    std::vector<PreparedCopy> copies;
    for (const auto& [device, total, members] : blocks) {
      const Buffer block =
          own_region(device, allocate_region(device, total, MemoryKind::Device, &Arena::of(device)),
                     total, MemoryKind::Device);
      const std::optional<std::size_t> index = locate(block).value().block;
      for (const std::size_t i : members) {
        places[i].block = index;
        const Array& bytes = packing.storages[i].bytes;
        const std::int64_t start = places[i].offset + stored[i].padding_before;
        copies.emplace_back(
            Array(block, bytes.dtype(), Layout::compact(bytes.shape(), 1).shifted(start)), bytes);
      }
    }
    if (!copies.empty()) CopyBatch(copies, CopyBatch::Runs::Once).run(std::nullopt);

    for (std::size_t i = 0; i < indices.size(); ++i) {
      PackedView& view = packing.views[i];
      add_view(indices[i], places[view.storage], std::move(view.layout));
    }
  }

  std::span<const Array> arrays_;
  SharedContents contents_;
  // Each one's index in `contents_`.
  std::map<std::pair<const Segment*, std::int64_t>, std::size_t> blocks_;
  std::map<SharedBuffer, std::size_t> buffers_;
};

}  // namespace

SharedContents gather(std::span<const Array> arrays, std::string metadata) {
  SharedContents contents = Gatherer(arrays).run();
  contents.metadata = std::move(metadata);
  write_description(contents);
  return contents;
}

}  // namespace devferry::detail

#include "serial/background/tree_snapshot.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <iterator>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/placing.hpp"
#include "runtime/registry.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/scratch.hpp"
#include "serial/packing/axis_order.hpp"
#include "serial/packing/packer.hpp"
#include "serial/packing/transfers.hpp"
#include "support/fork.hpp"

namespace devferry::detail {
namespace {

constexpr std::int64_t kCacheLine = 64;
/// The largest page that a block may be made of.
constexpr std::int64_t kPageBytes = 2 * kMiB;

/// Keeps the memory of the latest snapshots. Fresh pages cost more than the copy into them, and
/// pinning them costs more still.
class SnapshotMemory {
 public:
  static SnapshotMemory& get() {
    static SnapshotMemory& memory = *new SnapshotMemory;
    return memory;
  }

  /// A `cpu` buffer, pinned for `device` unless that is `cpu`. It comes back when it is dropped.
  Buffer lend(const Device& device, std::int64_t nbytes) {
    if (nbytes < kPageBytes) return allocate_buffer(cpu_device(), nbytes, MemoryKind::Device);
    std::optional<Block> block = reuse(device, nbytes);
    // With some room to spare, it serves a state that grows a little too.
    if (!block) block = allocate(device, round_up(nbytes + (nbytes / 64), kPageBytes));
    const std::span bytes(address_of(block->buffer), nbytes);
    const auto give_back = [this](Block* lent) { take_back(*std::unique_ptr<Block>(lent)); };
    return Buffer::wrap(bytes, std::shared_ptr<Block>(new Block(*std::move(block)), give_back));
  }

 private:
  static constexpr std::size_t kMaxBlocks = 2;

  struct Block {
    Device device;
    Buffer buffer;
  };

  static Block allocate(const Device& device, std::int64_t nbytes) {
    if (!device.state().is_cpu()) {
      try {
        Buffer pinned = allocate_buffer(device, nbytes, MemoryKind::Host);
        if (address_of(pinned) != nullptr) return {device, std::move(pinned)};
      } catch (const OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): pageable memory will do.
      }
    }
    return {device, allocate_buffer(cpu_device(), nbytes, MemoryKind::Device)};
  }

  /// If no block fits, this frees as many as make room for a new one.
  std::optional<Block> reuse(const Device& device, std::int64_t nbytes) {
    std::list<Block> freed;  // Freeing may wait for a device, so this outlives the lock.
    const std::scoped_lock lock(mutex_);
    if (std::exchange(generation_, fork_generation()) != fork_generation()) {
      lent_ = 0;
      freed.swap(idle_);
    }
    ++lent_;
    const auto fitting = std::ranges::find_if(idle_, [&](const Block& block) {
      return &block.device.state() == &device.state() && nbytes <= block.buffer.nbytes() &&
             block.buffer.nbytes() <= 2 * nbytes + kPageBytes;
    });
    if (fitting != idle_.end()) {
      freed.splice(freed.begin(), idle_, fitting);
      return freed.front();
    }
    while (!idle_.empty() && idle_.size() + lent_ > kMaxBlocks)
      freed.splice(freed.begin(), idle_, std::prev(idle_.end()));
    return std::nullopt;
  }

  void take_back(const Block& block) {
    if (block.buffer.device().state().is_cpu()) {
      // The system may now take the pages if it runs short. Otherwise they stay as they are.
      const auto start = reinterpret_cast<std::intptr_t>(address_of(block.buffer));
      const std::int64_t skipped = round_up(start, kPageBytes) - start;
      madvise(address_of(block.buffer) + skipped,
              (block.buffer.nbytes() - skipped) / kPageBytes * kPageBytes, MADV_FREE);
    }
    const std::scoped_lock lock(mutex_);
    lent_ -= std::min<std::size_t>(lent_, 1);
    if (idle_.size() < kMaxBlocks) idle_.push_front(block);
  }

  Mutex mutex_;
  unsigned generation_ = fork_generation();
  std::list<Block> idle_;  ///< The most recently used first.
  std::size_t lent_ = 0;
};

/// The device behind a link that has the largest array, or else `cpu`.
Device device_to_pin_for(const Packing& packing) {
  const Storage* largest = nullptr;
  for (const Storage& storage : packing.storages) {
    const Buffer& buffer = storage.bytes.buffer();
    if (is_staged_on_device(buffer) && buffer.device().state().has_kind(MemoryKind::Host) &&
        (largest == nullptr || storage.bytes.layout().nbytes() > largest->bytes.layout().nbytes()))
      largest = &storage;
  }
  return largest != nullptr ? largest->bytes.device() : cpu_device();
}

/// A copy's layout, with the order of axes that a file would record for `original`. That order
/// includes axes of extent 1, to which a copy may have given any stride.
Layout in_order_of(const Layout& original, const Layout& copy) {
  if (std::ranges::count(copy.shape(), 1) == 0) return copy;
  const Layout ordered = compact_with_order(copy.shape(), copy.itemsize(), axis_order_of(original));
  for (std::size_t axis = 0; axis < copy.rank(); ++axis) {
    if (copy.shape()[axis] > 1 && copy.strides()[axis] != ordered.strides()[axis]) return copy;
  }
  return ordered.shifted(copy.offset());
}

}  // namespace

Tree snapshot_of(const Tree& tree) {
  std::vector<Array> arrays;
  for_each_leaf(tree, [&](const std::string& /*name*/, const Tree& leaf) {
    if (const auto* array = leaf.get_if<Array>()) arrays.push_back(*array);
    if (const auto* shards = leaf.get_if<Tree::Shards>()) {
      for (const Shard& shard : *shards) arrays.push_back(shard.local);
    }
  });
  Packing packing = plan_packing(arrays, PackedForm::Faithful);
  std::int64_t total = 0;
  for (const Storage& storage : packing.storages)
    total = checked_add(total, round_up(storage.bytes.layout().nbytes(), kCacheLine));

  const Buffer block = SnapshotMemory::get().lend(device_to_pin_for(packing), total);
  std::vector<Buffer> copies;
  std::vector<Piece> pieces;
  std::int64_t offset = 0;
  for (Storage& storage : packing.storages) {
    const std::int64_t nbytes = storage.bytes.layout().nbytes();
    copies.emplace_back(sub_buffer(block, offset, nbytes)).memory()->displaced_from =
        std::make_shared<const SavedPlacement>(saved_placement(storage.bytes.buffer()));
    pieces.push_back({std::move(storage.bytes), address_of(block) + offset});
    offset += round_up(nbytes, kCacheLine);
  }
  download(pieces);

  auto view = packing.views.begin();
  return replace_arrays(tree, [&](const Array& original) {
    const auto& [storage, dtype, layout] = *view++;
    return Array(
        copies[storage], dtype,
        packing.storages[storage].is_span ? layout : in_order_of(original.layout(), layout));
  });
}

}  // namespace devferry::detail

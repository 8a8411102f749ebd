#include "devferry/checkpoint.hpp"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "array/copying.hpp"
#include "devferry/copy.hpp"
#include "devferry/error.hpp"
#include "layout/casting.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/chunks.hpp"
#include "serial/io/source.hpp"
#include "serial/packing/transfers.hpp"
#include "support/fork.hpp"

namespace devferry {
namespace detail {

class OpenCheckpoint {
 public:
  explicit OpenCheckpoint(Source source)
      : leaves(std::move(source.contents.leaves)), metadata(std::move(source.contents.metadata)) {
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const StoredLeaf& leaf = leaves[i];
      if (leaf.role == StoredLeaf::Role::Code) continue;
      if (!by_name.emplace(leaf.name, i).second) {
        source.shards[leaf.shard].file.refuse("two arrays are named " + in_quotes(leaf.name));
      }
      names.push_back(leaf.name);
    }
    shards_ = std::make_shared<const std::vector<Shard>>(std::move(source.shards));
  }

  /// The file that holds a leaf. It stays open for as long as the result is held.
  std::shared_ptr<const Shard> shard_of(std::size_t leaf) {
    const std::scoped_lock lock(mutex_);
    if (!shards_) {
      fail<std::invalid_argument>("cannot read ", in_quotes(leaves[leaf].name),
                                  ": its checkpoint has been closed");
    }
    return {shards_, &(*shards_)[leaves[leaf].shard]};
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    shards_ = nullptr;
  }

  const std::vector<StoredLeaf> leaves;
  const Metadata metadata;
  std::vector<std::string> names;
  std::unordered_map<std::string_view, std::size_t> by_name;

 private:
  Mutex mutex_;
  std::shared_ptr<const std::vector<Shard>> shards_;
};

namespace {

/// Chooses the axis along which to halve `layout` before reading it. Returns `nullopt` if it can be
/// read in one go, because its span is small and has no gap as large as a block.
std::optional<std::size_t> axis_to_cut(const Layout& layout, std::int64_t block_bytes) {
  const auto stride = [&](std::int64_t axis) { return std::abs(layout.strides()[axis]); };
  const auto reach = [&](std::int64_t axis) { return (layout.shape()[axis] - 1) * stride(axis); };
  Dims axes;
  for (std::int64_t axis = 0; axis < std::ssize(layout.shape()); ++axis) {
    if (reach(axis) > 0) axes.push_back(axis);
  }
  if (axes.empty()) return std::nullopt;
  std::ranges::sort(axes, {}, stride);
  std::int64_t covered = layout.itemsize();
  for (const std::int64_t axis : axes) {
    if (stride(axis) - covered >= block_bytes) return axes.back();
    covered += reach(axis);
  }
  if (covered <= kLargeChunk) return std::nullopt;
  return std::ranges::max(axes, {}, reach);
}

Layout part_of(const Layout& layout, std::size_t axis, std::int64_t first, std::int64_t count) {
  Dims shape = layout.shape();
  shape[axis] = count;
  return {std::move(shape), layout.strides(), layout.itemsize(),
          layout.offset() + (first * layout.strides()[axis])};
}

/// Reads a slice of a stored tensor into an array. The slice is split into boxes (rectangular
/// parts) that each need one contiguous read from the file.
class SliceReader {
 public:
  /// Pass `fresh` if `dst` is newly allocated. The padding inside its elements is then written too,
  /// so that no stale bytes remain there.
  SliceReader(const Shard& shard, std::size_t tensor, const DType& dtype, const Array& dst,
              bool fresh)
      : shard_(shard),
        tensor_(tensor),
        dtype_(dtype),
        dst_(claim(dst, Mode::Write)),
        fresh_(fresh) {}

  void read(const Layout& stored, const Progress& progress) const {
    ChunkRunner runner(stored.nbytes(), progress);
    if (stored.nbytes() > 0) add_boxes(runner, stored, dst_.layout());
    runner.finish();
    runner.report();
  }

 private:
  void add_boxes(ChunkRunner& runner, const Layout& from, const Layout& to) const {
    const std::optional<std::size_t> axis =
        axis_to_cut(from, std::max(shard_.header.block_bytes, kMinBlockBytes));
    if (!axis) {
      runner.add(from.nbytes(),
                 [this, from, to](Scratch& scratch) { read_box(from, to, scratch); });
      return;
    }
    const std::int64_t extent = from.shape()[*axis];
    for (const auto& [first, count] : {std::pair<std::int64_t, std::int64_t>(0, extent / 2),
                                       {extent / 2, extent - (extent / 2)}}) {
      add_boxes(runner, part_of(from, *axis, first, count), part_of(to, *axis, first, count));
    }
  }

  void read_box(const Layout& from, const Layout& to, Scratch& scratch) const {
    const ByteRange blocks = shard_.whole_blocks(tensor_, from.span());
    const auto start = [&](const Scratch::Slot& slot) {
      shard_.read(tensor_, blocks, slot.bytes);
      const Array box(Buffer::wrap(std::span(slot.bytes, blocks.size())), dtype_,
                      from.shifted(-blocks.begin));
      if (fresh_) {
        initialize(dst_.with(to), box, slot.queue);
      } else {
        copy(dst_.with(to), box, Casting::Unsafe, slot.queue);
      }
    };
    scratch.pass(round_up(blocks.size(), kSmallChunk), dst_.buffer(), start);
  }

  const Shard& shard_;
  std::size_t tensor_;
  const DType& dtype_;
  Array dst_;
  bool fresh_;
};

}  // namespace
}  // namespace detail

using detail::fail;

Array Checkpoint::Entry::read(const Placement& placement,
                              const std::function<void(const std::string&)>& warn,
                              const Progress& progress) const {
  return read(dtype_, placement, warn, progress);
}

Array Checkpoint::Entry::read(const DType& dtype, const Placement& placement,
                              const std::function<void(const std::string&)>& warn,
                              const Progress& progress) const {
  detail::require_cast(dtype, dtype_, Casting::Unsafe,
                       "read of " + detail::in_quotes(file_->leaves[leaf_].name));
  const std::shared_ptr<const detail::Shard> shard = file_->shard_of(leaf_);
  const std::size_t tensor = file_->leaves[leaf_].tensor;
  const Layout layout = layout_.compacted(Order::C, dtype.itemsize());
  Array fresh(shard->allocate(tensor, layout.nbytes(), placement, warn), dtype, layout);
  detail::SliceReader(*shard, tensor, dtype_, fresh, true).read(layout_, progress);
  return fresh;
}

void Checkpoint::Entry::read_into(const Array& dst, const Progress& progress) const {
  read_into(dst, Casting::Equiv, progress);
}

void Checkpoint::Entry::read_into(const Array& dst, Casting casting,
                                  const Progress& progress) const {
  const detail::StoredLeaf& leaf = file_->leaves[leaf_];
  detail::require_cast(dst.dtype(), dtype_, casting,
                       "read_into of " + detail::in_quotes(leaf.name));
  if (dst.shape() != shape()) {
    fail<std::invalid_argument>("read_into: the entry of ", detail::in_quotes(leaf.name),
                                " has shape ", shape(), ", but the destination ", dst.shape());
  }
  if (dst.buffer().readonly()) {
    fail<std::invalid_argument>("read_into: the destination is read-only");
  }
  const std::shared_ptr<const detail::Shard> shard = file_->shard_of(leaf_);
  detail::SliceReader(*shard, leaf.tensor, dtype_, dst, false).read(layout_, progress);
}

const std::vector<std::string>& Checkpoint::names() const { return file_->names; }
bool Checkpoint::contains(std::string_view name) const { return file_->by_name.contains(name); }
const Metadata& Checkpoint::metadata() const { return file_->metadata; }
void Checkpoint::close() const { file_->close(); }

Checkpoint::Entry Checkpoint::at(std::string_view name) const {
  const auto found = file_->by_name.find(name);
  if (found == file_->by_name.end()) {
    fail<std::out_of_range>("the checkpoint has no array named ", detail::in_quotes(name));
  }
  const detail::StoredLeaf& leaf = file_->leaves[found->second];
  if (leaf.role == detail::StoredLeaf::Role::SubByte) {
    file_->shard_of(found->second)->check_whole_bytes(leaf);
  }
  return {file_, found->second, leaf.dtype, leaf.layout};
}

Checkpoint open(const std::filesystem::path& path) {
  return Checkpoint(std::make_shared<detail::OpenCheckpoint>(detail::open_source(path)));
}

}  // namespace devferry

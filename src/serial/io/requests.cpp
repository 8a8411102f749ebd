#include "serial/io/requests.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "serial/io/direct_io.hpp"

namespace devferry::detail {
namespace {

/// A small read of a local file makes smaller requests, so that several threads have work.
constexpr std::int64_t kFewestRequests = 4;
constexpr std::int64_t kMinRequestBytes = 512 * kKiB;

/// A request to a remote store costs about as much as this fraction of a full one's data, so it
/// reads across gaps up to that size.
constexpr std::int64_t kGapsPerRequest = 16;

/// Chooses the axis along which to halve `layout` before reading it. Returns `nullopt` if it can be
/// read in one go, because its span is small and has no gap as large as a block.
std::optional<std::size_t> axis_to_cut(const Layout& layout, std::int64_t block_bytes,
                                       std::int64_t max_bytes) {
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
  if (covered <= max_bytes) return std::nullopt;
  return std::ranges::max(axes, {}, reach);
}

Layout part_of(const Layout& layout, std::size_t axis, std::int64_t first, std::int64_t count) {
  Dims shape = layout.shape();
  shape[axis] = count;
  return {std::move(shape), layout.strides(), layout.itemsize(),
          layout.offset() + (first * layout.strides()[axis])};
}

}  // namespace

Box::Layouts Box::layouts() const {
  if (strided) return *strided;
  const Dims shape{span.size() / read->stored.itemsize()};
  const auto row = [&](std::int64_t item, std::int64_t offset) {
    return Layout(shape, {item}, item, offset);
  };
  return {row(read->stored.itemsize(), span.begin),
          row(read->dst->layout().itemsize(), destination_of(span.begin))};
}

std::int64_t Requests::request_bytes_for(const ShardFile& shard) const {
  std::int64_t nbytes = shard.file.source().pace().request_bytes;
  if (shard.file.local() != nullptr)
    nbytes = std::clamp(nbytes_ / kFewestRequests, kMinRequestBytes, nbytes);
  return round_up(std::max<std::int64_t>(nbytes, 1),
                  std::max(shard.header.block_bytes, kMinBlockBytes));
}

Requests::Requests(std::span<const Read> reads) {
  for (const Read& read : reads) nbytes_ += read.stored.nbytes();
  boxes_.reserve(reads.size());
  const ShardFile* shard = nullptr;
  std::int64_t max_bytes = 0;
  for (const Read& read : reads) {
    if (read.stored.nbytes() == 0) continue;
    if (std::exchange(shard, read.shard) != read.shard) max_bytes = request_bytes_for(*shard);
    add_read(read, max_bytes);
  }
  const auto place = [](const Box& box) { return std::pair(box.read->shard, box.file_position()); };
  if (!std::ranges::is_sorted(boxes_, {}, place)) std::ranges::sort(boxes_, {}, place);
  join_boxes();
  find_cached();
}

void Requests::add_read(const Read& read, std::int64_t max_bytes) {
  const Layout& from = read.stored;
  const Layout& to = read.dst ? read.dst->layout() : from;
  const std::int64_t item = from.itemsize();
  if (!from.is_contiguous() || !to.is_contiguous() || kMinBlockBytes % item != 0 ||
      from.offset() % item != 0) {
    add_halves(read, from, to, max_bytes);
    return;
  }
  for (std::int64_t begin = from.offset(), end = 0; begin < from.span().end; begin = end) {
    end = std::min(round_up(begin + 1, max_bytes), from.span().end);
    boxes_.push_back({&read, {begin, end}, read.shard->whole_blocks(read.tensor, {begin, end})});
  }
}

void Requests::add_halves(const Read& read, const Layout& from, const Layout& to,
                          std::int64_t max_bytes) {
  const std::optional<std::size_t> axis =
      axis_to_cut(from, std::max(read.shard->header.block_bytes, kMinBlockBytes), max_bytes);
  if (!axis) {
    boxes_.push_back({&read, from.span(), read.shard->whole_blocks(read.tensor, from.span()),
                      std::make_unique<Box::Layouts>(Box::Layouts{from, to})});
    return;
  }
  const std::int64_t extent = from.shape()[*axis];
  for (const auto& [first, count] : {std::pair<std::int64_t, std::int64_t>(0, extent / 2),
                                     {extent / 2, extent - (extent / 2)}}) {
    add_halves(read, part_of(from, *axis, first, count), part_of(to, *axis, first, count),
               max_bytes);
  }
}

void Requests::join_boxes() {
  std::int64_t max_bytes = 0;
  std::int64_t max_gap = 0;
  for (const Box& box : boxes_) {
    const ShardFile* shard = box.read->shard;
    const ByteRange bytes{box.file_position(), box.file_position() + box.blocks.size()};
    if (requests_.empty() || requests_.back().shard != shard) {
      max_bytes = request_bytes_for(*shard);
      max_gap = shard->file.local() != nullptr ? 0 : max_bytes / kGapsPerRequest;
    } else if (FileRequest& last = requests_.back();
               bytes.begin <= last.bytes.end + max_gap &&
               bytes.end <= std::max(last.bytes.end, last.bytes.begin + max_bytes)) {
      last.bytes.end = std::max(last.bytes.end, bytes.end);
      last.boxes = {last.boxes.data(), last.boxes.size() + 1};
      continue;
    }
    requests_.push_back({shard, bytes, {&box, 1}});
  }
}

void Requests::find_cached() {
  std::vector<ByteRange> ranges;
  for (auto first = requests_.begin(), last = first; first != requests_.end(); first = last) {
    ranges.clear();
    for (; last != requests_.end() && last->shard == first->shard; ++last) {
      ranges.push_back(last->bytes);
    }
    const LocalFile* file = first->shard->file.local();
    if (file == nullptr) continue;
    const std::vector<bool> cached =
        nbytes_ < kMinDirectBytes ? std::vector(ranges.size(), true) : file->find_cached(ranges);
    for (std::size_t i = 0; i < ranges.size(); ++i) first[i].is_cold = !cached[i];
  }
}

}  // namespace devferry::detail

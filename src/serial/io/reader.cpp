#include "serial/io/reader.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "array/copy_batch.hpp"
#include "array/copying.hpp"
#include "array/route.hpp"
#include "hostcopy/hostcopy.hpp"
#include "layout/casting.hpp"
#include "serial/io/assembly.hpp"
#include "serial/io/direct_io.hpp"
#include "serial/io/executor.hpp"
#include "serial/io/requests.hpp"
#include "serial/packing/aliasing.hpp"

namespace devferry::detail {
namespace {

/// Bytes are read, verified and copied in steps of this size, so that they stay in the CPU's cache.
constexpr std::int64_t kStepBytes = 256 * kKiB;
/// For smaller boxes, a system call each costs more than copying them out of one larger read.
constexpr std::int64_t kMinBytesPerCall = 16 * kKiB;
/// Destinations of at least this size in all would not stay in the cache, so they bypass it.
constexpr std::int64_t kMinStreamedBytes = 16 * kMiB;

/// How the threads themselves can fill the linear boxes of a read, without the general copy.
struct HostRoute {
  std::byte* buffer = nullptr;  ///< Null if they cannot.
  std::optional<Conversion> conversion = std::nullopt;
};

HostRoute host_route_of(const Read& read) {
  if (!read.dst) return {};
  const Array& dst = *read.dst;
  if (!is_on_host(*dst.buffer().memory()) || !is_ready(dst, Mode::Write)) return {};
  if (dst.dtype() == read.dtype) {
    return {read.is_fresh || !read.dtype.has_padding() ? address_of(dst.buffer()) : nullptr};
  }
  const std::optional<Conversion> conversion =
      find_conversion(dst.dtype(), read.dtype, Casting::Unsafe);
  return {conversion ? address_of(dst.buffer()) : nullptr, conversion};
}

/// Carries out reads whose destinations share no memory.
class Reader {
 public:
  explicit Reader(std::vector<Read> reads) : reads_(std::move(reads)) {
    routes_.reserve(reads_.size());
    std::int64_t total = 0;
    for (Read& read : reads_) {
      // Only a wait on the calling thread can be interrupted, so do all the waiting here.
      if (read.dst) read.dst = claim(*read.dst, Mode::Write);
      routes_.push_back(host_route_of(read));
      total += read.stored.nbytes();
    }
    streams_ = total >= kMinStreamedBytes;
  }

  void run(Meter& meter) const {
    const Requests requests(reads_);
    const std::vector<FileRequest>& all = requests.all();
    run_requests(all.size(), depth_for(all), meter, [&](std::size_t index, Scratch& scratch) {
      serve(all[index], scratch);
      std::int64_t nbytes = 0;
      for (const Box& box : all[index].boxes) nbytes += box.nbytes();
      return nbytes;
    });
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (i == 0 || all[i].shard != all[i - 1].shard) all[i].shard->file.source().confirm();
    }
  }

 private:
  int depth_for(const std::vector<FileRequest>& requests) const {
    const auto cold = std::ranges::find_if(requests, &FileRequest::is_cold);
    if (cold == requests.end()) return depth_for_cores();
    return affordable_depth(cold->shard->file.source().pace(),
                            std::ranges::any_of(reads_, [](const Read& read) {
                              return read.dst && is_staged_on_device(read.dst->buffer());
                            }));
  }

  const HostRoute& route_of(const Box& box) const { return routes_[box.read - reads_.data()]; }

  bool goes_in_steps(const Box& box) const {
    return !box.strided && (!box.read->dst || route_of(box).buffer != nullptr);
  }

  void serve(const FileRequest& request, Scratch& scratch) const {
    const auto is_stepped = [&](const Box& box) { return goes_in_steps(box); };
    if (!request.is_cold && request.bytes.size() >= kMinBytesPerCall * std::ssize(request.boxes) &&
        std::ranges::all_of(request.boxes, is_stepped)) {
      for (const Box& box : request.boxes) place_in_steps(box, nullptr, scratch);
      return;
    }

    const InputFile& file = request.shard->file;
    const Box& largest = *std::ranges::max_element(
        request.boxes, {}, [](const Box& box) { return box.blocks.size(); });
    // Most of what a sparse box reads is for other reads, which then find it in the page cache.
    const bool is_dense = !largest.strided || 2 * largest.nbytes() > largest.span.size();
    const bool is_direct =
        request.is_cold && file.local() != nullptr && largest.read->dst && is_dense;
    ByteRange range = request.bytes;
    if (is_direct) {
      range = {range.begin / kDirectAlignment * kDirectAlignment,
               round_up(range.end, kDirectAlignment)};
    }
    const auto start = [&](const Scratch::Slot& slot) {
      const std::span bytes(slot.bytes, range.size());
      is_direct ? file.local()->read_direct(range.begin, bytes, gate_)
                : file.source().read(range.begin, bytes);
      std::vector<PreparedCopy> copies;
      for (const Box& box : request.boxes) {
        std::byte* blocks = slot.bytes + (box.file_position() - range.begin);
        if (goes_in_steps(box)) {
          place_in_steps(box, blocks, scratch);
        } else {
          place_whole(box, blocks, copies, slot.queue);
        }
      }
      if (!copies.empty()) CopyBatch(copies, CopyBatch::Runs::Once).run(slot.queue);
    };
    // A full chunk of scratch memory is aligned for direct I/O.
    const std::int64_t nbytes = std::max(range.size(), is_direct ? kChunkBytes : 0);
    largest.read->dst ? scratch.pass(nbytes, largest.read->dst->buffer(), start)
                      : start({scratch.reserve(nbytes)});
  }

  /// `blocks` holds the box's blocks. If it is null, each step is read here, and straight into the
  /// destination if no damaged byte could then stay there.
  void place_in_steps(const Box& box, const std::byte* blocks, Scratch& scratch) const {
    const Read& read = *box.read;
    const ShardFile& shard = *read.shard;
    const HostRoute& route = route_of(box);
    const bool may_go_straight = route.buffer != nullptr && !route.conversion &&
                                 (read.is_fresh || shard.header.block_bytes == 0);
    const std::int64_t step = std::max(shard.header.block_bytes, kStepBytes);
    for (std::int64_t done = 0; done < box.blocks.size(); done += step) {
      const ByteRange part{box.blocks.begin + done,
                           std::min(box.blocks.begin + done + step, box.blocks.end)};
      const ByteRange wanted{std::max(part.begin, box.span.begin),
                             std::min(part.end, box.span.end)};
      const bool goes_straight = blocks == nullptr && may_go_straight && wanted == part;

      const std::byte* bytes = blocks != nullptr ? blocks + done : nullptr;
      if (blocks == nullptr) {
        std::byte* out =
            goes_straight ? route.buffer + box.destination_of(wanted.begin) : scratch.reserve(step);
        shard.file.source().read(box.file_position() + done, std::span(out, part.size()));
        bytes = out;
      }
      shard.verify(read.tensor, part.begin, std::span(bytes, part.size()));
      if (goes_straight || route.buffer == nullptr) continue;
      const CopyPlan plan{
          .run = wanted.size() / read.dtype.itemsize() * read.dst->dtype().itemsize(),
          .dst_offset = box.destination_of(wanted.begin),
          .src_offset = wanted.begin - part.begin,
          .conversion = route.conversion};
      streams_ ? hostcopy::stream_piece(plan, route.buffer, bytes)
               : hostcopy::run(plan, route.buffer, bytes);
    }
  }

  /// Verifies the box's `blocks`, and either copies its elements or adds that to `copies`.
  static void place_whole(const Box& box, std::byte* blocks, std::vector<PreparedCopy>& copies,
                          const std::optional<Queue>& queue) {
    const Read& read = *box.read;
    const std::span bytes(blocks, box.blocks.size());
    read.shard->verify(read.tensor, box.blocks.begin, bytes);
    if (!read.dst) return;
    const Box::Layouts layouts = box.layouts();
    const Array from(Buffer::wrap(bytes), read.dtype, layouts.from.shifted(-box.blocks.begin));
    if (read.is_fresh && read.dtype.has_padding()) {
      initialize(read.dst->with(layouts.to), from, queue);
    } else {
      copies.emplace_back(read.dst->with(layouts.to), from, Casting::Unsafe);
    }
  }

  std::vector<Read> reads_;
  std::vector<HostRoute> routes_;  ///< One for each read.
  bool streams_ = false;
  mutable DiskGate gate_;
};

/// Whether the two put the same elements in the same place, as for tied weights.
bool is_same(const Read& a, const Read& b) {
  return a.shard == b.shard && a.tensor == b.tensor && a.dtype == b.dtype && a.stored == b.stored &&
         identity_of(*a.dst) == identity_of(*b.dst);
}

/// Deals the reads into rounds, so that those whose destinations overlap come one after another.
std::vector<std::vector<Read>> deal_into_rounds(std::vector<Read> reads) {
  const auto may_overlap = [](const Read& read) { return read.dst && !read.is_fresh; };
  std::vector<std::vector<Read>> rounds(1);
  if (std::ranges::count_if(reads, may_overlap) < 2) {
    rounds.front() = std::move(reads);
    return rounds;
  }
  std::vector<Array> arrays;
  arrays.reserve(reads.size());
  for (const Read& read : reads) {
    if (may_overlap(read)) arrays.push_back(*read.dst);
  }
  const std::vector<std::size_t> groups = group_by_shared_bytes(arrays);
  struct Latest {
    const Read* read = nullptr;
    std::size_t round = 0;
  };
  std::vector<Latest> latest_of_group(arrays.size());
  rounds.front().reserve(reads.size());
  auto group = groups.begin();
  for (const Read& read : reads) {
    std::size_t round = 0;
    if (may_overlap(read)) {
      Latest& latest = latest_of_group[*group++];
      if (latest.read != nullptr && is_same(*latest.read, read)) continue;
      round = latest.read != nullptr ? latest.round + 1 : 0;
      latest = {&read, round};
    }
    if (round == rounds.size()) rounds.emplace_back();
    rounds[round].push_back(read);
  }
  return rounds;
}

/// Replaces each read of an assembled array by reads of its boxes. The reads are of one checkpoint.
std::vector<Read> from_real_files(std::vector<Read> reads) {
  std::vector<const Read*> assembled;
  for (const Read& read : reads) {
    if (read.shard->assembly) assembled.push_back(&read);
  }
  if (assembled.empty()) return reads;
  std::vector<Read> real;
  assembled.front()->shard->assembly->cut_up(assembled, real);
  for (Read& read : reads) {
    if (!read.shard->assembly) real.push_back(std::move(read));
  }
  return real;
}

}  // namespace

void read_all(std::vector<Read> reads, const Progress& progress) {
  std::vector<std::vector<Read>> rounds = deal_into_rounds(std::move(reads));
  std::int64_t total = 0;
  for (std::vector<Read>& round : rounds) {
    round = from_real_files(std::move(round));
    for (const Read& read : round) total = checked_add(total, read.stored.nbytes());
  }
  Meter meter(total, progress);
  for (std::vector<Read>& round : rounds) Reader(std::move(round)).run(meter);
  meter.finish();
}

void verify(const OpenFiles& files, const Progress& progress) {
  const DType byte("uint8");
  std::vector<Read> reads;
  for (const std::shared_ptr<const ShardFile>& shard : files.all_files()) {
    for (std::size_t i = 0; i < shard->header.tensors.size(); ++i) {
      reads.push_back(
          {shard.get(), i, byte, Layout::compact({shard->header.tensors[i].bytes.size()}, 1)});
    }
  }
  read_all(std::move(reads), progress);
}

}  // namespace devferry::detail

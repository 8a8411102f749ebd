#include "serial/io/writer.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "array/copying.hpp"
#include "array/route.hpp"
#include "devferry/error.hpp"
#include "serial/format/format.hpp"
#include "serial/packing/packer.hpp"
#include "serial/packing/transfers.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {
namespace {

/// How much data of a file with a `fetch` is in memory at once.
constexpr std::int64_t kFetchedBytes = 32 * kMiB;

ByteRange common_part(ByteRange a, ByteRange b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

/// Those of `items`, which are in file order, that have bytes in `range` or lie within it.
template <class Item>
std::span<const Item> within(const std::vector<Item>& items, ByteRange Item::* bytes,
                             ByteRange range) {
  const auto first = std::ranges::upper_bound(items, range.begin, {},
                                              [&](const Item& item) { return (item.*bytes).end; });
  const auto last = std::ranges::lower_bound(first, items.end(), range.end, {},
                                             [&](const Item& item) { return (item.*bytes).begin; });
  return {first, last};
}

bool is_linear_on_host(const Extent& extent) {
  return is_on_host(*extent.bytes.buffer().memory()) && extent.bytes.layout().is_contiguous();
}

/// Parts are cut by their place in the file, as direct I/O and multipart uploads need, so they pay
/// no heed to tensors or blocks.
///
/// Even host memory is copied through the scratch memory, so that the checksums match the bytes
/// written if other threads modify the array. A disk also reads huge pages faster than the small
/// ones that most arrays are on.
class Writer {
 public:
  Writer(PlannedFile& plan, Sink& sink, Meter& meter)
      : plan_(plan), sink_(sink), meter_(meter), pace_(sink.pace()), checksums_(plan.block_count) {
    if (pace_.request_bytes <= 0 || sink.alignment() <= 0 ||
        pace_.request_bytes % sink.alignment() != 0) {
      fail<std::invalid_argument>("a sink asks for writes of ", pace_.request_bytes,
                                  " bytes on multiples of ", sink.alignment());
    }
    // Wait for pending writes here, because only a wait on the calling thread can be interrupted.
    for (Extent& extent : plan.extents) extent.bytes = claim(extent.bytes, Mode::Read);
    is_staged_on_device_ = std::ranges::any_of(plan.extents, [](const Extent& extent) {
      return is_staged_on_device(extent.bytes.buffer());
    });
  }

  void write() {
    if (plan_.block_bytes == 0) {
      write_plain();
    } else if (sink_.is_sequential()) {
      write_in_two_passes();
    } else {
      // The header goes last. Its last part may have to bring the first bytes of data with it.
      const std::int64_t head = std::ssize(plan_.head);
      const ByteRange last_of_head{(head - 1) / pace_.request_bytes * pace_.request_bytes,
                                   std::min(round_up(head, sink_.alignment()), plan_.size())};
      run({last_of_head.end, plan_.size()}, Pass::Write);
      run(last_of_head, Pass::SealAndWrite);
      run({0, last_of_head.begin}, Pass::Write);
    }
  }

  /// Writes nothing, and returns the checksum of each block.
  std::vector<std::uint32_t> checksum() && {
    run({0, plan_.size()}, Pass::ChecksumOnly);
    return std::move(checksums_);
  }

 private:
  /// Every pass adds the checksums of its parts.
  enum class Pass : std::uint8_t { ChecksumOnly, Write, SealAndWrite };

  void write_plain() {
    const std::int64_t window = round_up(kFetchedBytes, pace_.request_bytes);
    for (std::int64_t begin = 0; begin < plan_.size(); begin += window) {
      const ByteRange range{begin, std::min(begin + window, plan_.size())};
      plan_.extents.clear();
      if (const ByteRange data = data_in(range); data.size() > 0)
        plan_.extents.push_back({data, plan_.fetch(data)});
      run(range, Pass::Write);
    }
    plan_.extents.clear();
  }

  void write_in_two_passes() {
    run({0, plan_.size()}, Pass::ChecksumOnly);
    seal();
    const std::vector<std::uint32_t> sealed =
        std::exchange(checksums_, std::vector<std::uint32_t>(plan_.block_count));
    run({0, plan_.size()}, Pass::Write);
    if (checksums_ != sealed) {
      fail<Error>(
          "an array changed while it was being saved, after its checksums had been written");
    }
  }

  void run(ByteRange range, Pass pass) {
    if (range.size() == 0) return;
    const bool writes = pass != Pass::ChecksumOnly;
    const bool is_in_order = writes && sink_.is_sequential();
    const std::int64_t step = pace_.request_bytes;
    const int depth = is_in_order ? 1 : (writes ? pace_.depth : depth_for_cores());
    const std::int64_t first = range.begin / step;
    const auto request = [&](std::size_t index, Scratch& scratch) {
      const std::int64_t begin = (first + static_cast<std::int64_t>(index)) * step;
      const ByteRange part = common_part(range, {begin, begin + step});
      pass_part(part, pass, scratch);
      if (is_in_order) scratch.flush();
      return writes ? std::max<std::int64_t>(data_in(part).size(), 0) : 0;
    };
    run_requests(ceil_div(range.end, step) - first,
                 affordable_depth({step, depth}, is_staged_on_device_), meter_, request);
  }

  ByteRange data_in(ByteRange range) const {
    return common_part(range, {std::ssize(plan_.head), plan_.size()});
  }

  void pass_part(ByteRange part, Pass pass, Scratch& scratch) {
    const std::span extents = within(plan_.extents, &Extent::in_file, part);
    if (std::ranges::all_of(extents, is_linear_on_host)) {
      std::byte* staged = scratch.reserve(std::min(pace_.request_bytes, plan_.size()));
      for (const Extent& extent : extents) stage_from_host(extent, part, staged);
      send(part, pass, staged);
      return;
    }
    const Extent& largest = *std::ranges::max_element(extents, {}, [&](const Extent& extent) {
      return common_part(extent.in_file, part).size();
    });
    const auto start = [&](const Scratch::Slot& slot) {
      std::vector<Piece> pieces;
      for (const auto& [in_file, bytes] : extents) {
        const ByteRange range = common_part(in_file, part);
        if (range.size() == 0) continue;
        append_pieces(pieces, bytes, {range.begin - in_file.begin, range.end - in_file.begin},
                      slot.bytes + (range.begin - part.begin));
      }
      download(pieces, slot.queue);
    };
    scratch.pass(part.size(), largest.bytes.buffer(), start, [this, part, pass](std::byte* staged) {
      for (const PlannedTensor& tensor : within(plan_.tensors, &PlannedTensor::bytes, part)) {
        const ByteRange range = common_part(tensor.bytes, part);
        add_checksums(tensor, range, staged + (range.begin - part.begin));
      }
      send(part, pass, staged);
    });
  }

  /// Copies one block at a time, so that its checksum is computed from the CPU's cache.
  void stage_from_host(const Extent& extent, ByteRange part, std::byte* staged) {
    const std::int64_t step = plan_.block_bytes > 0 ? plan_.block_bytes : extent.in_file.size();
    const ByteRange range = common_part(extent.in_file, part);
    for (std::int64_t begin = range.begin, end = 0; begin < range.end; begin = end) {
      const std::int64_t skipped = begin - extent.in_file.begin;
      end = std::min(begin + step - (skipped % step), range.end);
      std::byte* copy = staged + (begin - part.begin);
      std::memcpy(copy,
                  address_of(extent.bytes.buffer()) + extent.bytes.layout().offset() + skipped,
                  end - begin);
      if (plan_.block_bytes > 0)
        add_checksums(plan_.tensors[&extent - plan_.extents.data()], {begin, end}, copy);
    }
  }

  /// `range` is the place in the file of the tensor's bytes at `staged`.
  void add_checksums(const PlannedTensor& tensor, ByteRange range, const std::byte* staged) {
    for (std::int64_t begin = range.begin, end = 0; begin < range.end; begin = end) {
      const std::int64_t block = (begin - tensor.bytes.begin) / plan_.block_bytes;
      const std::int64_t block_end =
          std::min(tensor.bytes.begin + ((block + 1) * plan_.block_bytes), tensor.bytes.end);
      end = std::min(block_end, range.end);
      const std::uint32_t checksum = crc32c(std::span(staged + (begin - range.begin), end - begin));
      std::atomic_ref(checksums_[tensor.first_block + block])
          .fetch_xor(crc32c_share(checksum, block_end - end), std::memory_order_relaxed);
    }
  }

  void seal() {
    char* digits = plan_.head.data() + plan_.checksums_at;
    for (const std::uint32_t checksum : checksums_) {
      write_checksum(checksum, std::exchange(digits, digits + kChecksumDigits));
    }
    write_checksum(header_checksum(plan_.head), plan_.head.data() + kChecksumAt);
  }

  /// `staged` has the part's data, and room for any of the header that belongs before that.
  void send(ByteRange part, Pass pass, std::byte* staged) {
    if (pass == Pass::ChecksumOnly) return;
    if (pass == Pass::SealAndWrite) seal();
    if (const ByteRange head = common_part(part, {0, std::ssize(plan_.head)}); head.size() > 0) {
      std::memcpy(staged, plan_.head.data() + head.begin, head.size());
    }
    sink_.write(part.begin, std::span(staged, part.size()));
  }

  PlannedFile& plan_;
  Sink& sink_;
  Meter& meter_;
  const Pace pace_;
  bool is_staged_on_device_ = false;
  std::vector<std::uint32_t> checksums_;  ///< One for each block.
};

class NoSink final : public Sink {
 public:
  Pace pace() const override { return {kChunkBytes}; }
  void write(std::int64_t /*offset*/, std::span<const std::byte> /*bytes*/) override {}
  void commit() override {}
};

}  // namespace

std::vector<std::uint32_t> checksums_of(std::span<const Array> arrays) {
  PlannedFile plan{.head = "", .block_bytes = kMaxBlockBytes};
  for (const Array& array : arrays) {
    const ByteRange bytes{plan.data_bytes, plan.data_bytes + array.layout().nbytes()};
    plan.tensors.push_back({"", "", {}, bytes, true, plan.block_count});
    plan.extents.push_back(
        {bytes, plan_packing({&array, 1}, PackedForm::Portable).storages.front().bytes});
    plan.data_bytes = bytes.end;
    plan.block_count += ceil_div(bytes.size(), plan.block_bytes);
  }
  NoSink sink;
  const Progress silent;
  Meter meter(0, silent);
  const std::vector<std::uint32_t> blocks = Writer(plan, sink, meter).checksum();
  std::vector<std::uint32_t> checksums;
  checksums.reserve(arrays.size());
  for (const PlannedTensor& tensor : plan.tensors) {
    checksums.push_back(crc32c(std::as_bytes(std::span(blocks).subspan(
        tensor.first_block, ceil_div(tensor.bytes.size(), plan.block_bytes)))));
  }
  return checksums;
}

void write_file(PlannedFile& plan, Sink& sink, Meter& meter) {
  Writer(plan, sink, meter).write();
  sink.flush();
}

void replace_file(Store& store, const std::filesystem::path& path, PlannedFile& plan, bool durable,
                  const Progress& progress) {
  const std::unique_ptr<Sink> sink = store.create(path, plan.size(), durable);
  Meter meter(plan.data_bytes, progress);
  write_file(plan, *sink, meter);
  meter.finish();
  sink->commit();
}

}  // namespace devferry::detail

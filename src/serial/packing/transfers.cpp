#include "serial/packing/transfers.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "array/copying.hpp"
#include "array/route.hpp"
#include "devferry/copy.hpp"
#include "hostcopy/hostcopy.hpp"
#include "runtime/running.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

/// For pieces of at least this size, the copy engine's choice of route matters more than the fixed
/// cost of a call.
constexpr std::int64_t kLargePiece = 256 * kKiB;
/// The cost of starting a transfer, as roughly the bytes that a device could move in that time.
constexpr std::int64_t kTransferCost = 32 * kKiB;
constexpr std::int64_t kMaxStaging = 8 * kMiB;

using Batch = std::vector<const Piece*>;
using Batches = std::map<DeviceState*, Batch>;

const Memory& memory_of(const Piece& piece) { return *piece.bytes.buffer().memory(); }
std::int64_t size_of(const Piece& piece) { return piece.bytes.layout().nbytes(); }

Location start_of(const Piece& piece) {
  return memory_of(piece).region.start + piece.bytes.layout().span().begin;
}

bool is_linear(const Piece& piece) {
  const Layout& layout = piece.bytes.layout();
  return layout.rank() == 1 && layout.strides()[0] == 1;
}

Array host_side(const Piece& piece) {
  return {Buffer::wrap(std::span(piece.host, size_of(piece))), piece.bytes.dtype(),
          Layout::compact(piece.bytes.shape(), 1)};
}

/// `queue` if it belongs to the device that holds `piece`.
std::optional<Queue> queue_for(const Piece& piece, const std::optional<Queue>& queue) {
  const Memory& memory = memory_of(piece);
  return !is_on_host(memory) && is_queue_of(memory.device, queue) ? queue : std::nullopt;
}

void transfer_unbatched(const Piece& piece, bool to_host, const std::optional<Queue>& queue) {
  if (size_of(piece) < kLargePiece && is_on_host(memory_of(piece)) && is_linear(piece) &&
      is_ready(piece.bytes, to_host ? Mode::Read : Mode::Write)) {
    piece.bytes.device().state().check_usable();
    std::byte* own = start_of(piece).address;
    std::memcpy(to_host ? piece.host : own, to_host ? own : piece.host, size_of(piece));
  } else if (to_host) {
    copy(host_side(piece), piece.bytes, queue_for(piece, queue));
  } else {
    copy(piece.bytes, host_side(piece), queue_for(piece, queue));
  }
}

/// Moves the pieces that gain nothing from batching, and returns the others grouped by device.
Batches transfer_or_batch(std::span<const Piece> pieces, bool to_host,
                          const std::optional<Queue>& queue) {
  Batches batches;
  for (const Piece& piece : pieces) {
    if (size_of(piece) == 0) continue;
    if (size_of(piece) >= kLargePiece || is_on_host(memory_of(piece)) ||
        !memory_of(piece).region.host_transferable) {
      transfer_unbatched(piece, to_host, queue);
    } else {
      batches[&piece.bytes.device().state()].push_back(&piece);
    }
  }
  return batches;
}

Access access_to(const Piece& piece, Mode mode) {
  return Access::of(piece.bytes.buffer(), piece.bytes.layout(), mode);
}

/// A piece and its position in its allocation. The bytes between two pieces of the same allocation
/// are safe to read.
struct LocatedPiece {
  std::uintptr_t allocation = 0;
  ByteRange span;
  const Piece* piece = nullptr;
};

LocatedPiece locate(const Piece* piece) {
  const Memory& memory = memory_of(*piece);
  const Position start = position_of(memory);
  const std::shared_ptr<Memory> whole = memory.whole.lock();
  const void* allocation = start.space;
  if (allocation == nullptr) allocation = whole ? whole.get() : &memory;
  const ByteRange span = piece->bytes.layout().span();
  return {reinterpret_cast<std::uintptr_t>(allocation),
          {start.offset + span.begin, start.offset + span.end},
          piece};
}

/// Neighbouring pieces that are downloaded in one transfer, together with the gaps between them.
struct Run {
  std::span<const LocatedPiece> members;
  std::int64_t nbytes = 0;
};

Run first_run(std::span<const LocatedPiece> rest) {
  ByteRange span = rest.front().span;
  std::size_t count = 1;
  for (; count < rest.size(); ++count) {
    const LocatedPiece& next = rest[count];
    if (next.allocation != rest.front().allocation || next.span.begin - span.end > kTransferCost ||
        next.span.end - span.begin > kMaxStaging) {
      break;
    }
    span.end = std::max(span.end, next.span.end);
  }
  return {rest.first(count), span.size()};
}

bool is_worth_one_transfer(const Run& run) {
  std::int64_t separate_cost = 0;
  for (const LocatedPiece& member : run.members)
    separate_cost += size_of(*member.piece) + kTransferCost;
  return run.nbytes <= std::min(separate_cost, kMaxStaging);
}

/// Copies each piece of `runs`, which lie back to back at `staged`, to its place on the host.
void scatter(std::span<const Run> runs, const std::byte* staged) {
  for (const Run& run : runs) {
    for (const LocatedPiece& member : run.members) {
      const Layout& layout = member.piece->bytes.layout();
      CopyPlan plan = plan_copy(Layout::compact(layout.shape(), 1), layout);
      plan.src_offset += member.span.begin - run.members.front().span.begin - layout.span().begin;
      hostcopy::run(plan, member.piece->host, staged);
    }
    staged += run.nbytes;
  }
}

void download_runs(DeviceState& device, std::span<const Run> runs, std::int64_t nbytes) {
  if (runs.empty()) return;
  Accesses accesses;
  for (const Run& run : runs) {
    for (const LocatedPiece& member : run.members) {
      accesses.push_back(access_to(*member.piece, Mode::Read));
    }
  }
  const auto download_and_scatter = [&](BorrowedStream& borrowed) {
    const Location staging = borrowed.host_staging(0, nbytes);
    std::byte* next = staging.address;
    for (const Run& run : runs) {
      borrowed.stream().transfer(
          {{{.address = next}}, {start_of(*run.members.front().piece)}, run.nbytes});
      next += run.nbytes;
    }
    borrowed.stream().synchronize();
    scatter(runs, staging.address);
  };
  run_blocking(accesses, [&](Writing&) { device.with_borrowed_stream(download_and_scatter); });
}

void download_batch(DeviceState& device, const Batch& batch, const std::optional<Queue>& queue) {
  std::vector<LocatedPiece> located(batch.size());
  std::ranges::transform(batch, located.begin(), locate);
  std::ranges::sort(located, {}, [](const LocatedPiece& one) {
    return std::pair(one.allocation, one.span.begin);
  });
  std::vector<Run> runs;
  std::int64_t staged = 0;
  for (std::span<const LocatedPiece> rest = located; !rest.empty();) {
    const Run run = first_run(rest);
    rest = rest.subspan(run.members.size());
    if (!is_worth_one_transfer(run)) {
      for (const LocatedPiece& member : run.members) transfer_unbatched(*member.piece, true, queue);
      continue;
    }
    if (staged + run.nbytes > kMaxStaging) {
      download_runs(device, std::exchange(runs, {}), std::exchange(staged, 0));
    }
    runs.push_back(run);
    staged += run.nbytes;
  }
  download_runs(device, runs, staged);
}

/// Calls `visit` with each box (rectangular part) of `layout` that makes up `range`, which counts
/// elements in C order.
void for_each_box(const Layout& layout, ByteRange range, FunctionRef<void(Layout)> visit) {
  if (range.size() == layout.size()) {
    visit(layout);
    return;
  }
  const std::int64_t row = layout.size() / layout.shape()[0];
  while (range.size() > 0) {
    const std::int64_t first = range.begin / row;
    const std::int64_t skipped = range.begin % row;
    if (skipped == 0 && range.size() >= row) {
      visit(layout.index({Slice{first, range.end / row}}));
      range.begin = range.end / row * row;
    } else {
      const std::int64_t count = std::min(row - skipped, range.size());
      for_each_box(layout.index({first}), {skipped, skipped + count}, visit);
      range.begin += count;
    }
  }
}

}  // namespace

void download(std::span<const Piece> pieces, const std::optional<Queue>& queue) {
  for (const auto& [device, batch] : transfer_or_batch(pieces, true, queue)) {
    download_batch(*device, batch, queue);
  }
}

void upload(std::span<const Piece> pieces, const std::optional<Queue>& queue) {
  for (const auto& [device, batch] : transfer_or_batch(pieces, false, queue)) {
    Accesses accesses;
    std::vector<Transfer> transfers;
    for (const Piece* piece : batch) {
      accesses.push_back(access_to(*piece, Mode::Write));
      transfers.push_back({{start_of(*piece)}, {{.address = piece->host}}, size_of(*piece)});
    }
    run_on_device(memory_of(*batch.front()).device, queue_for(*batch.front(), queue),
                  std::move(accesses),
                  [transfers = std::move(transfers)](Stream& stream, Writing& writing) {
                    for (const Transfer& transfer : transfers) {
                      enqueue_transfer(stream, transfer, writing);
                    }
                  });
  }
}

void append_pieces(std::vector<Piece>& pieces, const Array& bytes, ByteRange range,
                   std::byte* host) {
  for_each_box(bytes.layout(), range, [&](Layout box) {
    const std::int64_t nbytes = box.nbytes();
    pieces.push_back({bytes.with(std::move(box)), host});
    host += nbytes;
  });
}

}  // namespace devferry::detail

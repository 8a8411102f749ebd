#include <algorithm>

#include "array/copying.hpp"
#include "array/route.hpp"
#include "devferry/checkpoint.hpp"
#include "serial/format/format.hpp"
#include "serial/format/header_writer.hpp"
#include "serial/io/atomic_file.hpp"
#include "serial/io/chunks.hpp"
#include "serial/packing/transfers.hpp"
#include "support/crc32c.hpp"

namespace devferry {
namespace detail {
namespace {

/// Copies `segments` back to back into `slot`, or enqueues that.
void fetch(const PlannedFile& plan, std::span<const Segment> segments, const Scratch::Slot& slot) {
  std::vector<Piece> pieces;
  pieces.reserve(segments.size());
  std::byte* next = slot.bytes;
  for (const auto& [tensor, bytes] : segments) {
    append_pieces(pieces, plan.tensors[tensor].bytes, bytes, next);
    next += bytes.size();
  }
  download(pieces, slot.queue);
}

/// Writes into the header the checksums of `segments`, which lie back to back at `staged`.
void add_checksums(PlannedFile& plan, std::span<const Segment> segments, const std::byte* staged) {
  for (const auto& [tensor, bytes] : segments) {
    char* digits = plan.head.data() + plan.tensors[tensor].checksums_at;
    for (std::int64_t begin = bytes.begin; begin < bytes.end; begin += plan.block_bytes) {
      const std::span block(staged, std::min(plan.block_bytes, bytes.end - begin));
      write_checksum(crc32c(block), digits + (begin / plan.block_bytes * kChecksumDigits));
      staged += block.size();
    }
  }
}

/// Even host memory is copied through the scratch memory, so that the checksums match the bytes
/// written even if other threads modify the array. The copy overlaps with another chunk's write,
/// because file systems perform writes one at a time.
void write_chunk(PlannedFile& plan, const AtomicFile& file, bool durable, const Chunk& chunk,
                 Scratch& scratch) {
  const auto write = [&file, durable, in_file = chunk.bytes](const std::byte* staged) {
    file.write(in_file.begin, std::span(staged, in_file.size()));
    if (durable) file.start_sync(in_file.begin, in_file.size());
  };
  const auto [tensor, bytes] = chunk.segments.front();
  const Array& source = plan.tensors[tensor].bytes;
  if (chunk.segments.size() == 1 && is_on_host(*source.buffer().memory()) &&
      source.layout().rank() == 1) {
    // Copy one block at a time, because a copy of the whole chunk would bypass the CPU cache.
    std::byte* staging = scratch.reserve(chunk.bytes.size());
    for (std::int64_t begin = bytes.begin; begin < bytes.end; begin += plan.block_bytes) {
      const Segment block{tensor, {begin, std::min(begin + plan.block_bytes, bytes.end)}};
      fetch(plan, {&block, 1}, {staging + (begin - bytes.begin)});
      add_checksums(plan, {&block, 1}, staging + (begin - bytes.begin));
    }
    write(staging);
    return;
  }
  scratch.pass(
      chunk.bytes.size(), plan.tensors[chunk.largest_tensor()].bytes.buffer(),
      [&](const Scratch::Slot& slot) { fetch(plan, chunk.segments, slot); },
      [&plan, &chunk, write](const std::byte* staged) {
        add_checksums(plan, chunk.segments, staged);
        write(staged);
      });
}

}  // namespace
}  // namespace detail

void save(const std::filesystem::path& path, const Tree& tree, const SaveOptions& options) {
  using namespace detail;
  PlannedFile plan = plan_file(tree, options.metadata);
  // Wait for pending writes here. The pool's threads would wait too, but only a wait on the calling
  // thread can be interrupted.
  for (auto& tensor : plan.tensors) tensor.bytes = claim(tensor.bytes, Mode::Read);
  std::int64_t position = std::ssize(plan.head);
  AtomicFile file(path, checked_add(position, plan.data_bytes));

  const Chunker::Work work = [&](const Chunk& chunk, Scratch& scratch) {
    write_chunk(plan, file, options.durable, chunk, scratch);
  };
  ChunkRunner runner(plan.data_bytes, options.progress);
  Chunker chunker(runner, work, plan.block_bytes);
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    const Array& bytes = plan.tensors[i].bytes;
    const ByteRange in_file{position, position + bytes.layout().nbytes()};
    chunker.add(i, in_file, is_on_host(*bytes.buffer().memory()));
    position = in_file.end;
  }
  chunker.flush();
  runner.finish();

  write_checksum(header_checksum(plan.head), plan.head.data() + kChecksumAt);
  file.write(0, std::as_bytes(std::span(plan.head)));
  if (options.durable) file.sync();
  runner.report();  // The progress callback's last chance to cancel the save.
  file.commit(options.durable);
}

}  // namespace devferry

#include <algorithm>

#include "array/route.hpp"
#include "devferry/checkpoint.hpp"
#include "serial/atomic_file.hpp"
#include "serial/chunks.hpp"
#include "serial/format.hpp"
#include "serial/header_writer.hpp"
#include "serial/transfers.hpp"
#include "support/crc32c.hpp"

namespace devferry {
namespace detail {
namespace {

/// Even host memory passes through the scratch. The checksums are then of the very bytes that are
/// written, whatever other threads do to the array. That copy hides behind another chunk's write,
/// since file systems take those one at a time.
void write_chunk(PlannedFile& plan, const AtomicFile& file, const Chunk& chunk, Scratch& scratch) {
  std::byte* const staging = scratch.reserve(chunk.bytes.size());
  std::vector<Piece> pieces;
  pieces.reserve(chunk.segments.size());
  std::byte* next = staging;
  for (const Segment& segment : chunk.segments) {
    append_pieces(pieces, plan.tensors[segment.tensor].bytes, segment.bytes, next);
    next += segment.bytes.size();
  }
  download(pieces);

  next = staging;
  for (const auto& [tensor, bytes] : chunk.segments) {
    char* digits = plan.head.data() + plan.tensors[tensor].checksums_at;
    for (std::int64_t begin = bytes.begin; begin < bytes.end; begin += plan.block_bytes) {
      const std::span block(next, std::min(plan.block_bytes, bytes.end - begin));
      write_checksum(crc32c(block), digits + (begin / plan.block_bytes * kChecksumDigits));
      next += block.size();
    }
  }
  file.write(chunk.bytes.begin, {staging, next});
}

}  // namespace
}  // namespace detail

void save(const std::filesystem::path& path, const Tree& tree, const SaveOptions& options) {
  using namespace detail;
  PlannedFile plan = plan_file(tree, options.metadata);
  std::int64_t position = std::ssize(plan.head);
  AtomicFile file(path, checked_add(position, plan.data_bytes));

  const Chunker::Work work = [&](const Chunk& chunk, Scratch& scratch) {
    write_chunk(plan, file, chunk, scratch);
    if (options.durable) file.start_sync(chunk.bytes.begin, chunk.bytes.size());
  };
  ChunkRunner runner(plan.data_bytes, options.progress);
  Chunker chunker(runner, work);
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
  runner.report();  // The last chance to abandon it.
  file.commit(options.durable);
}

}  // namespace devferry

#pragma once

// Splits file reads and writes into chunks and runs them on several threads, so that one chunk's
// device transfer and checksums overlap with another chunk's file I/O.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "devferry/checkpoint.hpp"
#include "serial/io/scratch.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {

/// The chunk size for small host tensors, so that even a few megabytes of them keep several threads
/// busy.
inline constexpr std::int64_t kSmallChunk = 512 * kKiB;
/// The chunk size otherwise. It is large enough for efficient device transfers, a transpose's
/// tiles, whole huge pages, and the page cache's large folios. Saving takes about 7% longer with a
/// quarter of this size, and about 7% longer with twice this size.
inline constexpr std::int64_t kLargeChunk = 2 * kMiB;

/// Runs chunks in rounds, and reports progress between rounds. A failure ends the round early, and
/// is rethrown on the calling thread.
class ChunkRunner {
 public:
  ChunkRunner(std::int64_t total, const Progress& progress);

  /// Adds a chunk, and may first run the chunks added earlier. `nbytes` is the chunk's share of the
  /// total, for progress reports.
  void add(std::int64_t nbytes, std::function<void(Scratch&)> work);

  /// Runs the remaining chunks. It does not report progress, so the caller makes the final
  /// `report`.
  void finish();

  void report() const;

 private:
  const Progress& progress_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  std::int64_t waiting_bytes_ = 0;
  std::vector<std::function<void(Scratch&)>> waiting_;
  std::vector<Scratch> scratches_;
};

/// Part of a tensor.
struct Segment {
  std::size_t tensor = 0;
  ByteRange bytes;  ///< Within the tensor.
};

/// Segments that are adjacent in a file.
struct Chunk {
  ByteRange bytes;  ///< In the file.
  std::vector<Segment> segments;

  /// The tensor with the most bytes here, whose device decides how the chunk is staged.
  std::size_t largest_tensor() const {
    return std::ranges::max(segments, {}, [](const Segment& one) { return one.bytes.size(); })
        .tensor;
  }
};

/// Combines small tensors into one chunk, and splits large tensors into several.
class Chunker {
 public:
  using Work = std::function<void(const Chunk&, Scratch&)>;

  /// `work` must stay alive until `runner` has finished. The chunk that it is given lasts until the
  /// scratch memory has been flushed.
  Chunker(ChunkRunner& runner, const Work& work, std::int64_t block_bytes)
      : runner_(runner), work_(work), large_chunk_(std::max(kLargeChunk, block_bytes)) {}

  /// `bytes` is the tensor's range in the file. A tensor is split only at block boundaries.
  void add(std::size_t tensor, ByteRange bytes, bool is_on_host);

  /// Hands the last chunk to the runner.
  void flush();

 private:
  ChunkRunner& runner_;
  const Work& work_;
  std::int64_t large_chunk_;
  Chunk open_;
};

}  // namespace devferry::detail

#pragma once

// Cuts the traffic with a file into chunks, and runs them on several threads, so that one chunk's
// transfer and checksums overlap with another's reading or writing.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "devferry/checkpoint.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {

/// For small tensors on the host, so that a few megabytes of them already occupy several threads.
inline constexpr std::int64_t kSmallChunk = 512 * kKiB;
/// Long enough for a device's transfer, a transpose's tiles, whole huge pages, and the page cache's
/// large folios. Saving takes about 7% longer with a quarter of this, and as much with twice.
inline constexpr std::int64_t kLargeChunk = 2 * kMiB;

/// One thread's staging memory.
class Scratch {
 public:
  /// Valid until the next call.
  std::byte* reserve(std::int64_t nbytes);

 private:
  std::shared_ptr<std::byte> bytes_;
  std::int64_t nbytes_ = 0;
};

/// Runs chunks in rounds, and reports progress between those. A failure ends the round early, and
/// is thrown on the calling thread.
class ChunkRunner {
 public:
  ChunkRunner(std::int64_t total, const Progress& progress);

  /// May run this and earlier chunks. `nbytes` is what it counts for in the total.
  void add(std::int64_t nbytes, std::function<void(Scratch&)> work);

  /// Runs what is left. The report of the end is the caller's to make.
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

/// Segments that lie side by side in a file.
struct Chunk {
  ByteRange bytes;  ///< In the file.
  std::vector<Segment> segments;
};

/// Joins small tensors into chunks, and cuts large ones.
class Chunker {
 public:
  using Work = std::function<void(const Chunk&, Scratch&)>;

  /// `work` must last until `runner` has finished.
  Chunker(ChunkRunner& runner, const Work& work, std::int64_t block_bytes)
      : runner_(runner), work_(work), large_chunk_(std::max(kLargeChunk, block_bytes)) {}

  /// `bytes` are the tensor's in the file. It is cut only between blocks.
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

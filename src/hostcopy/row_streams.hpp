#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "hostcopy/simd/kernels.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// The contiguous rows that a tile writes.
struct TileRows {
  explicit TileRows(const CopyPlan& tile);

  Axes across;
  std::vector<std::int64_t> starts;
  std::int64_t row_bytes;
  std::int64_t lines;          ///< The whole lines in the rows' lengths.
  std::int64_t pace_per_line;  ///< `Lookahead::pace` for prefetching one line during the tile.
};

/// One thread's streaming stores. A row rarely starts or ends on a cache line, and only whole lines
/// can be streamed. So each track holds its rows' partial lines back, for as long as its tiles
/// continue the same rows.
class RowStreams {
 public:
  /// The memory needed for `tracks` tracks of up to `max_rows` rows. A multiple of the cache line.
  static std::int64_t scratch_bytes(std::int64_t tracks, std::int64_t max_rows);

  RowStreams(const Kernels& kernels, std::int64_t tracks, std::int64_t max_rows,
             std::byte* scratch);
  RowStreams(const RowStreams&) = delete;
  RowStreams& operator=(const RowStreams&) = delete;

  /// Writes what is held back, and makes all the stores visible to other threads.
  ~RowStreams();

  /// Writes a tile's rows from `stage`, and may load a line on either side of it. `rows` must be at
  /// least a line long, and outlive this object.
  void write(std::int64_t track, const TileRows& rows, std::byte* dst, const std::byte* stage,
             const Lookahead& ahead) {
    Track& open = tracks_[static_cast<std::size_t>(track)];
    const bool continues = open.rows != nullptr && open.lines.first + open.lines.row_bytes == dst &&
                           (open.rows == &rows || open.rows->across == rows.across);
    if (!continues) reopen(open, rows, dst);
    open.rows = &rows;
    open.lines.row_bytes += rows.row_bytes;
    kernels_.stream_rows({dst, open.lines.starts, open.lines.count, rows.row_bytes,
                          open.lines.heads, open.lines.tails},
                         stage, continues, ahead);
  }

 private:
  struct Track {
    const TileRows* rows;  ///< Those of its last tile, or null.
    OpenRows lines;        ///< With the length that the rows have reached.
  };

  void reopen(Track& track, const TileRows& rows, std::byte* dst) const;

  const Kernels& kernels_;
  std::span<Track> tracks_;
};

}  // namespace devferry::detail::hostcopy

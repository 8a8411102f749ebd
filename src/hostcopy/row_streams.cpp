#include "hostcopy/row_streams.hpp"

#include <memory>

#include "hostcopy/axes.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {

TileRows::TileRows(const CopyPlan& tile)
    : across(split_rows(tile).across),
      starts(list_offsets(across, &Axis::dst_stride)),
      row_bytes(split_rows(tile).row_bytes),
      lines(std::ssize(starts) * (row_bytes / kLineBytes)),
      pace_per_line((std::int64_t{1} << kPaceBits) / lines) {}

std::int64_t RowStreams::scratch_bytes(std::int64_t tracks, std::int64_t max_rows) {
  return round_up(tracks * ((2 * max_rows * kLineBytes) + std::int64_t{sizeof(Track)}), kLineBytes);
}

RowStreams::RowStreams(const Kernels& kernels, std::int64_t tracks, std::int64_t max_rows,
                       std::byte* scratch)
    : kernels_(kernels) {
  const std::int64_t each = max_rows * kLineBytes;
  std::byte* heads = scratch;
  std::byte* tails = heads + (tracks * each);
  tracks_ = {reinterpret_cast<Track*>(tails + (tracks * each)), static_cast<std::size_t>(tracks)};
  for (Track& track : tracks_) {
    std::construct_at(&track, Track{nullptr, {nullptr, nullptr, 0, 0, heads, tails}});
    heads += each;
    tails += each;
  }
}

RowStreams::~RowStreams() {
  for (const Track& track : tracks_) kernels_.close_rows(track.lines);
  kernels_.fence();
}

void RowStreams::reopen(Track& track, const TileRows& rows, std::byte* dst) const {
  kernels_.close_rows(track.lines);
  track.lines = {dst, rows.starts.data(), std::ssize(rows.starts),
                 0,   track.lines.heads,  track.lines.tails};
}

}  // namespace devferry::detail::hostcopy

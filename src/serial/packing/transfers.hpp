#pragma once

// Moves many pieces of arrays between their devices and the host. Small pieces share one wait for
// the device, and neighbouring pieces share one download.
//
// Transfers to or from the device of `queue` may only have been enqueued on return, and the pieces'
// host memory should then be pinned. All others are complete.

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "devferry/array.hpp"

namespace devferry::detail {

struct Piece {
  Array bytes;                ///< Of type `uint8`.
  std::byte* host = nullptr;  ///< The host copy of those bytes, contiguous in C order.
};

void download(std::span<const Piece> pieces, const std::optional<Queue>& queue = std::nullopt);

/// Each piece must be contiguous on its device.
void upload(std::span<const Piece> pieces, const std::optional<Queue>& queue = std::nullopt);

/// Appends the few pieces that make up `range` of `bytes`, counted in C order. Their host copies
/// lie back to back, starting at `host`.
void append_pieces(std::vector<Piece>& pieces, const Array& bytes, ByteRange range,
                   std::byte* host);

}  // namespace devferry::detail

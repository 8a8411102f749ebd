#pragma once

// Moves many pieces between their devices and the host. Small ones share one wait for the device,
// and neighbours share one download. All of it is complete on return.

#include <cstddef>
#include <span>
#include <vector>

#include "devferry/array.hpp"

namespace devferry::detail {

struct Piece {
  Array bytes;                ///< Of type `uint8`.
  std::byte* host = nullptr;  ///< The same bytes, side by side in C order.
};

void download(std::span<const Piece> pieces);

/// Each piece is contiguous on its device.
void upload(std::span<const Piece> pieces);

/// Appends the few pieces that make up `range` of the C order of `bytes`, for `host` onwards.
void append_pieces(std::vector<Piece>& pieces, const Array& bytes, ByteRange range,
                   std::byte* host);

}  // namespace devferry::detail

#pragma once

// Moves many pieces of arrays between their devices and the host, as one `CopyBatch`. With a queue,
// the copies may only have been enqueued on return, and the pieces' host memory should be pinned.
// The host copies of the pieces lie in one block of memory, in order.

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "devferry/array.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

struct Piece {
  Array bytes;                ///< Of type `uint8`.
  std::byte* host = nullptr;  ///< The host copy of those bytes, contiguous in C order.
};

void download(std::span<const Piece> pieces, const std::optional<Queue>& queue = std::nullopt);

/// No two pieces may share a byte.
void upload(std::span<const Piece> pieces, const std::optional<Queue>& queue = std::nullopt);

/// Calls `visit` with each box (rectangular part) of `layout` that makes up `range`, which counts
/// elements in C order.
void for_each_box(const Layout& layout, ByteRange range, FunctionRef<void(Layout)> visit);

/// Appends the few pieces that make up `range` of `bytes`, counted in C order. Their host copies
/// lie back to back, starting at `host`.
void append_pieces(std::vector<Piece>& pieces, const Array& bytes, ByteRange range,
                   std::byte* host);

}  // namespace devferry::detail

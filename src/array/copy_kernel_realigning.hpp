#pragma once

// The realigning kernels, for layouts whose addresses or strides rule out wide words. They move
// aligned 16-byte words anyway. A thread loads the aligned words that cover a window of the source,
// shifts the window into place in registers, and permutes its bytes. Only the words at the ends of
// a destination row are stored item by item.

#include <cstdint>
#include <string>
#include <string_view>

#include "array/copy_kernel_source.hpp"

namespace devferry::detail {

inline constexpr std::int64_t kRealignedWord = 16;

/// The consecutive pixels that a thread takes from one row of the source.
struct SourceWindow {
  std::int64_t pixels = 0;
  std::int64_t bytes = 0;  ///< From the lowest to the highest, gaps included.
  std::int64_t loads = 0;  ///< The most aligned words that it can touch.
};

/// The window that holds everything for one destination word of a `RealignedRows` form.
SourceWindow row_window(const CopyKernelForm& form);

/// How a block of a `RealignedTiles` form divides its tile. As in `CopyKernelForm`, x runs along
/// the destination's rows and y along the source's.
struct RealignedTile {
  /// A cell is one window from each of `cell_x` source rows, which one thread transposes.
  SourceWindow window = {};
  std::int64_t cell_x = 0;
  std::int64_t cells_x = 0;
  std::int64_t cells_y = 0;
  /// Each destination row has its own alignment, so a tile also holds this many pixels of the tile
  /// before it. A word that spans two tiles is then stored whole, by the second.
  std::int64_t halo = 0;

  /// The distances between tiles, in pixels.
  std::int64_t step_x() const { return (cells_x * cell_x) - halo; }
  std::int64_t step_y() const { return cells_y * window.pixels; }
};

RealignedTile realigned_tile(const CopyKernelForm& form);

/// The two parts of a realigning form's source, before and after the text that all kernels share.
std::string realigning_definitions(const CopyKernelForm& form);
std::string_view realigning_body(const CopyKernelForm& form);

}  // namespace devferry::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "hostcopy/machine.hpp"
#include "hostcopy/shuffle_tile.hpp"
#include "hostcopy/tiling.hpp"
#include "hostcopy/transpose_tile.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Copies a tile run by run, which suits any tile.
class LoopTile {
 public:
  static constexpr const char* kName = "tiled loops";

  explicit LoopTile(const CopyPlan& tile);
  void copy(std::byte* dst, const std::byte* src, Lookahead& ahead) const;

 private:
  std::int64_t run_;
  Axes axes_;
};

struct TileOptions {
  bool stream = false;     ///< Use streaming stores, unless the destination's rows are too short.
  bool read_gaps = false;  ///< Whether bytes between the source's runs may be loaded.
};

/// Copies the whole tiles of a tiling. With streaming stores, each tile is put together in a small
/// staging buffer and then written out in whole cache lines.
class TiledCopy {
 public:
  TiledCopy(const Tiling& tiling, const Machine& machine, TileOptions options);

  const char* name() const;
  bool streams() const { return stage_bytes() > 0; }
  std::int64_t stage_bytes() const { return stage_.bytes; }

  /// Copies the tiles `[first, last)`. `stage` is `stage_bytes()` of memory private to the thread.
  void copy(std::byte* dst, const std::byte* src, std::int64_t first, std::int64_t last,
            std::byte* stage) const;

 private:
  using Method = std::variant<TransposeTile, ShuffleTile, LoopTile>;

  /// Where a tile's contiguous rows lie in the staging buffer. Empty without streaming.
  struct Stage {
    CopyPlan tile = {};  ///< The copy from the source to the staging buffer.
    std::vector<Offsets> rows = {};
    std::int64_t row_bytes = 0;
    std::int64_t bytes = 0;
  };

  static Stage lay_out_stage(const CopyPlan& tile);
  static Method choose_method(const CopyPlan& tile, const Kernels& kernels, bool may_shuffle);
  void copy_tile(std::byte* dst, const std::byte* src, Lookahead& ahead) const;

  const Kernels* kernels_;
  Axes grid_;
  Stage stage_;
  Method method_;
  std::vector<std::int64_t> source_lines_;
};

}  // namespace devferry::detail::hostcopy

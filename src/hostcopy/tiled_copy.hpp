#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "hostcopy/convert/converter.hpp"
#include "hostcopy/machine.hpp"
#include "hostcopy/row_streams.hpp"
#include "hostcopy/tile.hpp"
#include "hostcopy/tiling.hpp"
#include "hostcopy/walk.hpp"
#include "hostcopy/work_split.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

struct TileOptions {
  bool large = false;        ///< Prefetch, and stream unless the destination's rows are too short.
  bool read_gaps = false;    ///< Whether bytes between the source's runs may be loaded.
  std::int64_t threads = 1;  ///< About how many threads will share the copy.
};

/// Copies a plan tile by tile. A tile that is converted or streamed is first gathered into a stage:
/// a buffer in the first-level cache that holds the tile in the destination's order, without gaps.
class TiledCopy {
 public:
  TiledCopy(const CopyPlan& plan, const Machine& machine, TileOptions options);

  const char* name() const { return tiles_.front().gather.name(); }
  bool streams() const { return tiles_.front().rows.has_value(); }

  /// The number of units to divide among workers.
  std::int64_t units() const { return walk_.size(); }

  /// A multiple of the cache line, and zero if `copy` needs no scratch memory.
  std::int64_t scratch_bytes() const;

  /// Copies the blocks that `worker` takes. `dst` and `src` point to the plan's first run.
  /// `scratch` is aligned to a cache line, and private to the thread.
  void copy(std::byte* dst, const std::byte* src, Worker& worker, std::byte* scratch) const;

 private:
  /// What is prepared for all the tiles of one shape.
  struct TileKind {
    TileKind(const Shape& shape, const Kernels& kernels, TileOptions options);

    std::optional<TileRows> rows;     ///< Set if the tile is streamed.
    std::optional<LoopTile> scatter;  ///< From the stage, if it is converted and not streamed.
    Tile gather;                      ///< To the stage if either is set, else to the destination.
    bool in_order;                    ///< Whether the source is laid out as the stage would be.
    std::int64_t units;
  };

  /// What is prepared for all the blocks of one shape.
  struct BlockKind {
    std::vector<Place> tiles;         ///< Their shapes are indices into `tiles_`.
    std::vector<std::int64_t> lines;  ///< To prefetch. Empty unless the copy is large.
  };

  class ThreadCopy;

  /// Appends to `blocks_`, and counts the block's tiles in `tile_shapes`.
  void add_block_kind(const Shape& block, const Extents& tile, std::vector<Shape>& tile_shapes);
  std::int64_t tracks() const { return walk_.tracks() * tracks_per_block_; }
  std::int64_t stages_bytes() const { return (converter_ ? 2 : 1) * stage_bytes_; }

  const Kernels* kernels_;
  TileOptions options_;
  ByteRange source_span_;  ///< Relative to the first run.
  bool may_skip_pages_;
  std::optional<Converter> converter_;
  std::vector<TileKind> tiles_;
  std::vector<BlockKind> blocks_;
  std::int64_t tracks_per_block_ = 1;
  std::int64_t max_rows_ = 0;  ///< Of a streamed tile.
  std::int64_t stage_bytes_ = 0;
  Walk walk_;
};

}  // namespace devferry::detail::hostcopy

#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "hostcopy/shuffle_tile.hpp"
#include "hostcopy/transpose_tile.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Copies a tile run by run, which suits any tile.
class LoopTile {
 public:
  static constexpr const char* kName = "tiled loops";

  explicit LoopTile(const CopyPlan& tile);
  void copy(std::byte* dst, const std::byte* src) const;

 private:
  std::int64_t run_;
  Axes axes_;
};

/// The fastest way to copy tiles of one shape, without conversion, within the cache.
class Tile {
 public:
  /// `shuffled_uses` is the number of tiles that may be copied by shuffles, which take longer to
  /// prepare. It must be zero if the bytes between the source's runs may not be loaded.
  Tile(const CopyPlan& tile, const Kernels& kernels, std::int64_t shuffled_uses);

  const char* name() const;
  void copy(std::byte* dst, const std::byte* src) const;

 private:
  using Method = std::variant<TransposeTile, ShuffleTile, LoopTile>;

  static Method choose_method(const CopyPlan& tile, const Kernels& kernels,
                              std::int64_t shuffled_uses);

  Method method_;
};

}  // namespace devferry::detail::hostcopy

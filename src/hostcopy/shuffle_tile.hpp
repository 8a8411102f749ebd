#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "hostcopy/simd/kernels.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Builds each lane of the destination from a few shuffled loads. This one method covers channel
/// interleaving in both directions, reversal, byte swaps, short steps and items of odd sizes.
///
/// Loads cover bytes between the runs too, but stay inside the tile's source span.
class ShuffleTile {
 public:
  static constexpr const char* kName = "byte shuffle";

  /// Returns nullopt unless the rows are at least a lane long and shuffling is cheaper than copying
  /// run by run.
  static std::optional<ShuffleTile> prepare(const CopyPlan& tile, const Kernels& kernels);

  void copy(std::byte* dst, const std::byte* src, Lookahead& ahead) const;

 private:
  /// The source offset of each byte of a lane, relative to that of its first byte.
  struct Sources {
    std::array<std::int64_t, kLaneBytes> bytes;
    std::int64_t last_load;  ///< No window may start after this.

    friend bool operator==(const Sources&, const Sources&) = default;
  };

  /// All the lanes of a row that are built in the same way.
  struct Pattern {
    Sources sources;
    std::vector<Window> windows;
    std::vector<Sweep> sweeps;
  };

  ShuffleTile(const CopyPlan& row, Axes across, const Kernels& kernels);

  std::int64_t cost() const;
  static std::vector<Window> cover(const Sources& sources);
  Pattern& pattern_for(const Sources& sources);

  const Kernels* kernels_;
  std::vector<Pattern> patterns_;
  std::vector<Offsets> rows_;
};

}  // namespace devferry::detail::hostcopy

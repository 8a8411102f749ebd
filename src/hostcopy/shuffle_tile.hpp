#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "hostcopy/simd/kernels.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Builds each vector of the destination from a few shuffled loads. This one method covers channel
/// interleaving in both directions, reversal, byte swaps, short steps and items of odd sizes.
///
/// Loads cover bytes between the runs too, but stay inside the tile's source span.
class ShuffleTile {
 public:
  static constexpr const char* kName = "byte shuffle";

  /// Returns nullopt unless the rows are at least a lane long, and preparing and shuffling `uses`
  /// tiles is cheaper than copying them run by run.
  static std::optional<ShuffleTile> prepare(const CopyPlan& tile, const Kernels& kernels,
                                            std::int64_t uses);

  void copy(std::byte* dst, const std::byte* src) const;

 private:
  /// All the vectors of a row that are built in the same way.
  struct Pattern {
    std::vector<Window> windows;
    std::vector<Sweep> sweeps;
  };

  ShuffleTile(const CopyPlan& row, Axes across, const Kernels& kernels);

  /// Adds a sweep of vectors, the first of which has its bytes at `origins` in the source. No load
  /// for that vector starts after `last_load`.
  void add(std::span<const std::int64_t> origins, std::int64_t last_load, const Sweep& sweep);
  std::int64_t cost() const;

  const Kernels* kernels_;
  std::vector<Pattern> patterns_;
  std::vector<Offsets> rows_;
};

}  // namespace devferry::detail::hostcopy

#include "hostcopy/tile.hpp"

#include <algorithm>
#include <utility>

#include "hostcopy/loops.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// An inner loop with fewer iterations spends more time on setup than on copying.
constexpr std::int64_t kMinInnerExtent = 8;

}  // namespace

LoopTile::LoopTile(const CopyPlan& tile) : run_(tile.run), axes_(tile.axes) {
  // The tile is in the cache, so its loops can run in any order.
  if (!axes_.empty() && axes_.back().extent < kMinInnerExtent) {
    Axis* const longest = std::ranges::max_element(axes_, {}, &Axis::extent);
    std::rotate(longest, longest + 1, axes_.end());
  }
}

void LoopTile::copy(std::byte* dst, const std::byte* src) const {
  copy_loops(dst, src, run_, axes_);
}

Tile::Tile(const CopyPlan& tile, const Kernels& kernels, std::int64_t shuffled_uses)
    : method_(choose_method(tile, kernels, shuffled_uses)) {}

Tile::Method Tile::choose_method(const CopyPlan& tile, const Kernels& kernels,
                                 std::int64_t shuffled_uses) {
  if (auto transpose = TransposeTile::prepare(tile, kernels)) return std::move(*transpose);
  if (auto shuffle = ShuffleTile::prepare(tile, kernels, shuffled_uses)) return std::move(*shuffle);
  return LoopTile(tile);
}

const char* Tile::name() const {
  return std::visit([]<class Method>(const Method& /*method*/) { return Method::kName; }, method_);
}

void Tile::copy(std::byte* dst, const std::byte* src) const {
  std::visit([&](const auto& method) { method.copy(dst, src); }, method_);
}

}  // namespace devferry::detail::hostcopy

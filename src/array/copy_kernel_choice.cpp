#include "array/copy_kernel_choice.hpp"

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "array/copy_kernel_pixels.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

using Method = CopyKernelForm::Method;

constexpr std::int64_t kWidestWord = 16;
// GPUs access memory in sectors of this size. If neighbouring items never share a sector, tiling
// cannot coalesce their accesses.
constexpr std::int64_t kSector = 32;
// A smaller copy stays in cache in any access order, so it is not worth building another kernel
// for.
constexpr std::int64_t kGatherBelow = 4 * kKiB;
constexpr std::int64_t kMaxChannels = 8;
// Limits on what one thread holds in registers, which also bound a block's shared memory.
constexpr std::int64_t kThreadBytes = 64;
constexpr std::int64_t kMaxCellsPerThread = 16;
// Axes are added to a side of a tile until the side spans at least this many items.
constexpr std::int64_t kLongSide = 256;
// Each pixel format needs its own realigning kernel, which only a larger copy repays.
constexpr std::int64_t kRealignFrom = 64 * kKiB;

/// A plan whose runs are single items, and whose source and destination have their smallest strides
/// along different axes.
struct Transposition {
  std::int64_t item = 0;
  Axis along_dst = {};
  Axis along_src = {};
  Axes others = {};
  /// The bitwise OR of every address and stride that a wider word must divide.
  std::int64_t other_bits = 0;
};

Axis take(Axes& axes, Axis* chosen) {
  const Axis axis = *chosen;
  axes.erase(chosen);
  return axis;
}

std::optional<Transposition> find_transposition(Axes axes, std::int64_t item,
                                                std::int64_t positions) {
  Axis* closest = std::ranges::min_element(axes, {}, [](const Axis& axis) {
    return axis.src_stride != 0 ? std::abs(axis.src_stride) : kSector;
  });
  if (closest == axes.begin() || closest->src_stride == 0 ||
      std::abs(closest->src_stride) >= kSector || axes[0].src_stride == 0) {
    return std::nullopt;
  }
  const Axis along_src = take(axes, closest);
  const Axis along_dst = take(axes, axes.begin());
  return Transposition{item, along_dst, along_src, axes, positions | stride_bits(axes)};
}

std::optional<CopyKernelChoice> choose_planes(const Transposition& t) {
  if (t.along_dst.dst_stride != t.item || t.along_src.src_stride != t.item) return std::nullopt;
  const bool to_pixels = t.along_dst.extent <= kMaxChannels;
  const Axis channel = to_pixels ? t.along_dst : t.along_src;
  const Axis pixel = to_pixels ? t.along_src : t.along_dst;
  const std::int64_t plane_stride = to_pixels ? channel.src_stride : channel.dst_stride;
  const std::int64_t word = widest_word(t.other_bits | plane_stride | (pixel.extent * t.item));
  const std::int64_t plane_words = pixel.extent * t.item / word;
  if (channel.extent > kMaxChannels || plane_words < kCopyBlockSize ||
      (to_pixels ? pixel.dst_stride : pixel.src_stride) != channel.extent * t.item) {
    return std::nullopt;
  }

  CopyKernelChoice choice = {
      .form = {to_pixels ? Method::Interleave : Method::Deinterleave, t.item, word, channel.extent},
      .plane_words = plane_words,
      .dst_step = channel.dst_stride,
      .src_step = channel.src_stride};
  const std::int64_t stretch = kCopyBlockSize * word / t.item;
  choice.rest.push_back({ceil_div(plane_words, kCopyBlockSize), stretch * pixel.dst_stride,
                         stretch * pixel.src_stride});
  for (const Axis& axis : t.others) choice.rest.push_back(axis);
  return choice;
}

/// If `side` is short, finds the axis in `others` that continues it in memory and moves that axis
/// to `side`. Returns whether it did.
bool lengthen(Axes& side, Axes& others, std::int64_t Axis::* stride) {
  const std::int64_t next = std::abs(side.back().*stride) * side.back().extent;
  Axis* found =
      std::ranges::find(others, next, [&](const Axis& axis) { return std::abs(axis.*stride); });
  if (found == others.end() || index_count(side) >= kLongSide) return false;
  side.push_back(take(others, found));
  return true;
}

std::int64_t widest_cell_word(const Transposition& t) {
  if (t.along_dst.dst_stride != t.item || t.along_src.src_stride != t.item) return t.item;
  std::int64_t word = widest_word(t.other_bits | t.along_dst.src_stride | t.along_src.dst_stride |
                                  ((t.along_dst.extent | t.along_src.extent) * t.item));
  while (word * word / t.item > kThreadBytes) word /= 2;
  return word;
}

/// Makes the tile as square as the lengths of the sides allow, with at least one cell per thread.
void shape_tile(CopyKernelForm& form, std::int64_t x_cells, std::int64_t y_cells) {
  const std::int64_t cell_bytes = form.word * form.word / form.item;
  const std::int64_t cells =
      kCopyBlockSize * std::min(kThreadBytes / cell_bytes, kMaxCellsPerThread);
  form.tile_x = form.tile_y = 1;
  while (form.tile_x * form.tile_y < cells) {
    const bool x_wants = form.tile_x < std::min(x_cells, kCopyBlockSize);
    const bool y_wants = form.tile_y < std::min(y_cells, kCopyBlockSize);
    if (!x_wants && !y_wants && form.tile_x * form.tile_y >= kCopyBlockSize) break;
    const bool grow_x = x_wants == y_wants ? form.tile_x <= form.tile_y : x_wants;
    (grow_x ? form.tile_x : form.tile_y) *= 2;
  }
}

CopyKernelChoice choose_tiles(Transposition t) {
  CopyKernelChoice choice = {.form = {Method::Tiled, t.item, widest_cell_word(t)},
                             .x = {t.along_dst},
                             .y = {t.along_src},
                             .dst_step = t.along_src.dst_stride,
                             .src_step = t.along_dst.src_stride};
  for (bool grew = true; grew;) {
    grew = lengthen(choice.x, t.others, &Axis::dst_stride);
    grew = lengthen(choice.y, t.others, &Axis::src_stride) || grew;
  }
  const std::int64_t items = choice.form.word / t.item;
  for (Axis* axis : {choice.x.begin(), choice.y.begin()}) {
    *axis = {axis->extent / items, axis->dst_stride * items, axis->src_stride * items};
  }
  shape_tile(choice.form, index_count(choice.x), index_count(choice.y));
  choice.rest.push_back({ceil_div(index_count(choice.x), choice.form.tile_x)});
  choice.rest.push_back({ceil_div(index_count(choice.y), choice.form.tile_y)});
  for (const Axis& axis : t.others) choice.rest.push_back(axis);
  return choice;
}

/// Chooses among the kernels whose words must divide every position and stride.
CopyKernelChoice choose_aligned(const CopyPlan& plan, std::int64_t positions, bool may_transpose) {
  const std::int64_t word = widest_word(positions | plan.run | stride_bits(plan.axes));
  Axes axes = plan.axes;
  if (plan.run > word || axes.empty()) axes.push_back({plan.run / word, word, word});
  std::ranges::reverse(axes);

  if (may_transpose && plan.bytes() >= kGatherBelow && !plan.is_ordered()) {
    if (const auto transposition = find_transposition(axes, word, positions)) {
      if (auto planes = choose_planes(*transposition)) return *planes;
      return choose_tiles(*transposition);
    }
  }
  return {.form = {Method::Gather, word, word}, .rest = axes};
}

CopyKernelChoice choose_misaligned(const CopyPlan& plan) {
  Axes axes = plan.axes;
  axes.push_back(plan.run_as_axis());
  std::ranges::reverse(axes);
  const std::int64_t size = plan.unit().dst_stride;
  return {
      .form = {.item = size, .word = size, .conversion = plan.conversion, .is_misaligned = true},
      .rest = axes};
}

/// A conversion moves its elements as a plain copy of the wider type would. So this chooses for
/// that copy, and then scales each side back to its own type.
CopyKernelChoice choose_converting(const CopyPlan& plan, Location dst, Location src,
                                   bool may_transpose) {
  const std::int64_t dst_size = plan.unit().dst_stride;
  const std::int64_t src_size = plan.unit().src_stride;
  const std::int64_t wider = std::max(dst_size, src_size);
  // Higher bits of a position do not affect the choice, and might overflow when scaled.
  constexpr std::int64_t kLowBits = 0xFFF;
  const Axis positions{1, position_bits(dst) & kLowBits, position_bits(src) & kLowBits};
  const auto is_aligned = [&](const Axis& axis) {
    return axis.dst_stride % dst_size == 0 && axis.src_stride % src_size == 0;
  };
  if (!is_aligned(positions) || !std::ranges::all_of(plan.axes, is_aligned)) {
    return choose_misaligned(plan);
  }

  const auto widened = [&](const Axis& axis) {
    return Axis{axis.extent, axis.dst_stride / dst_size * wider,
                axis.src_stride / src_size * wider};
  };
  CopyPlan plain{plan.run_as_axis().extent * wider};
  for (const Axis& axis : plan.axes) plain.axes.push_back(widened(axis));
  CopyKernelChoice choice = choose_aligned(plain, stride_bits({widened(positions)}), may_transpose);

  const auto scale_back = [&](std::int64_t& bytes, std::int64_t size) {
    bytes = bytes / wider * size;
  };
  for (Axes* axes : {&choice.x, &choice.y, &choice.rest}) {
    for (Axis& axis : *axes) {
      scale_back(axis.dst_stride, dst_size);
      scale_back(axis.src_stride, src_size);
    }
  }
  scale_back(choice.dst_step, dst_size);
  scale_back(choice.src_step, src_size);
  scale_back(choice.form.item, dst_size);
  scale_back(choice.form.word, dst_size);
  choice.form.conversion = plan.conversion;
  return choice;
}

}  // namespace

CopyKernelChoice choose_gather_kernel(const CopyPlan& plan, Location dst, Location src) {
  if (plan.conversion) return choose_converting(plan, dst, src, false);
  return choose_aligned(plan, position_bits(dst) | position_bits(src), false);
}

CopyKernelChoice choose_copy_kernel(const CopyPlan& plan, Location dst, Location src) {
  if (plan.conversion) return choose_converting(plan, dst, src, true);
  CopyKernelChoice aligned = choose_aligned(plan, position_bits(dst) | position_bits(src), true);
  // A gather computes the position of every word, so it needs wider words than the others do.
  const std::int64_t wide_enough = aligned.form.method == Method::Gather ? 8 : 4;
  if (aligned.form.word >= wide_enough || plan.bytes() < kRealignFrom || plan.is_ordered()) {
    return aligned;
  }
  return choose_realigning(plan, dst, src).value_or(aligned);
}

CopyKernelChoice choose_fill_kernel(const CopyPlan& plan, Location dst) {
  Axes outer = plan.axes;
  std::int64_t row = plan.run;
  if (!outer.empty() && outer.back().dst_stride == row) {
    row *= outer.back().extent;
    outer.pop_back();
  }
  std::ranges::reverse(outer);
  const std::int64_t item = widest_word(position_bits(dst) | row | stride_bits(outer));
  const std::int64_t word = row >= kLongRow ? kWidestWord : item;
  CopyKernelChoice choice = {.form = {Method::Fill, item, word}, .row_bytes = row};
  choice.rest.push_back({words_in_row(choice.form, row)});
  for (const Axis& axis : outer) choice.rest.push_back(axis);
  return choice;
}

std::int64_t index_count(const Axes& axes) {
  std::int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.extent;
  return count;
}

std::int64_t words_in_row(const CopyKernelForm& form, std::int64_t row_bytes) {
  return ceil_div(row_bytes + form.word - form.item, form.word);
}

std::int64_t widest_word(std::int64_t bits) {
  bits |= kWidestWord;
  return bits & -bits;
}

std::int64_t position_bits(const Location& location) {
  return location.offset | reinterpret_cast<std::intptr_t>(location.address);
}

std::int64_t stride_bits(const Axes& axes) {
  std::int64_t bits = 0;
  for (const Axis& axis : axes) bits |= axis.dst_stride | axis.src_stride;
  return bits;
}

}  // namespace devferry::detail

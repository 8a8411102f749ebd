#include "array/copy_kernels.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

/// A contiguous conversion of at least this size takes a second launch for the few elements at its
/// end that do not fill a wide word.
constexpr std::int64_t kSplitTailFrom = kMiB;
constexpr std::int64_t kMostNumbersInWord = 16;

/// Whether runs that overlap would write the same value to each byte that they share.
bool overlaps_agree(const Axes& axes, std::span<const std::byte> value) {
  return std::ranges::all_of(axes, [&](const Axis& axis) {
    for (std::size_t i = 0; i < value.size(); ++i) {
      if (value[i] != value[(i + axis.dst_stride) % value.size()]) return false;
    }
    return true;
  });
}

}  // namespace

KernelCopy::KernelCopy(const CopyPlan& plan, Location dst, Location src)
    : ordered_(plan.is_ordered()) {
  const auto add = [&](const CopyPlan& piece) {
    const Location to = dst + piece.dst_offset;
    const Location from = src + piece.src_offset;
    const ByteRange span = piece.src_span();
    pieces_.push_back({to,
                       from,
                       choose_copy_kernel(piece, to, from),
                       {span.begin - piece.src_offset, span.end - piece.src_offset}});
  };
  std::int64_t max_bytes = kMaxCopyKernelBytes;
  if (plan.conversion && plan.axes.empty() && plan.run >= kSplitTailFrom) {
    const Axis run = plan.run_as_axis();
    const std::int64_t whole_words = run.extent / kMostNumbersInWord * kMostNumbersInWord;
    max_bytes = std::min(max_bytes, whole_words * std::max(run.dst_stride, run.src_stride));
  }
  for_each_piece(plan, max_bytes, add);
}

KernelCopy KernelCopy::filling(const CopyPlan& plan, Location dst,
                               std::span<const std::byte> value) {
  KernelCopy fill;
  fill.ordered_ = plan.is_ordered() && !overlaps_agree(plan.axes, value);
  FillPattern& pattern = fill.pattern_;
  pattern.period = to_loop({plan.run});
  for (std::size_t i = 0; i < pattern.bytes.size(); ++i) pattern.bytes[i] = value[i % value.size()];
  for_each_piece(plan, kMaxCopyKernelBytes, [&](const CopyPlan& piece) {
    const Location to = dst + piece.dst_offset;
    fill.pieces_.push_back({to, to, choose_fill_kernel(piece, to)});
  });
  return fill;
}

void KernelCopy::prepare(DeviceState& device) {
  for (Piece& piece : pieces_) {
    const CopyKernelForm& form = piece.choice.form;
    piece.function = device.builtin_function(form.describe(), "dv_copy",
                                             [&] { return form.source(*device.info().dialect); });
  }
}

StoredCommands KernelCopy::to_commands(DeviceState& device) && {
  prepare(device);
  return [kernel = std::move(*this)](Stream& stream, Writing& writing) {
    kernel.enqueue(stream, writing);
  };
}

void KernelCopy::enqueue(Stream& stream, Writing& writing) const {
  for (const Piece& piece : pieces_) enqueue(stream, piece, writing);
}

void KernelCopy::enqueue(Stream& stream, const Piece& piece, Writing& writing) const {
  const CopyKernelChoice& choice = piece.choice;
  CopyLoops loops = {.dst_step = choice.dst_step,
                     .src_step = choice.src_step,
                     .src_begin = piece.src.offset + piece.src_span.begin,
                     .src_end = piece.src.offset + piece.src_span.end,
                     .row_bytes = static_cast<std::int32_t>(choice.row_bytes),
                     .pattern = pattern_};
  for (const Axis& axis : choice.x) loops.loops.at(loops.end++) = to_loop(axis);
  loops.x_end = loops.end;
  for (const Axis& axis : choice.y) loops.loops.at(loops.end++) = to_loop(axis);
  loops.y_end = loops.end;

  Axes on_host;  // Loops that do not fit in `CopyLoops` run on the host, with one launch per index.
  std::int64_t count = 1;
  for (const Axis& axis : choice.rest) {
    if (std::cmp_less(loops.end, CopyLoops::kCapacity)) {
      loops.loops.at(loops.end++) = to_loop(axis);
      count *= axis.extent;
    } else {
      on_host.push_back(axis);
    }
  }
  std::ranges::reverse(on_host);

  const std::array<Argument, 3> arguments{{{.memory = piece.dst},
                                           {.memory = piece.src},
                                           {.value = std::as_bytes(std::span(&loops, 1))}}};
  Launch launch{.grid = {count, 1, 1},
                .block = {std::min(kCopyBlockSize, piece.function->max_block_size()), 1, 1},
                .arguments = arguments};
  if (const std::int64_t words = choice.form.words_per_thread(); words > 0) {
    loops.x_count = count;
    launch.grid[0] = ceil_div(count, launch.block[0] * words);
    // If runs overwrite each other, use a single thread, which writes them in loop order.
    if (ordered_) launch.grid[0] = launch.block[0] = 1;
  } else {
    loops.x_count = choice.x.empty() ? choice.plane_words : index_count(choice.x);
    loops.y_count = choice.y.empty() ? choice.source_row_pixels : index_count(choice.y);
  }
  for_each_index(on_host, [&](std::int64_t dst_offset, std::int64_t src_offset) {
    loops.dst_offset = piece.dst.offset + dst_offset;
    loops.src_offset = piece.src.offset + choice.src_start + src_offset;
    stream.launch(*piece.function, launch);
    writing.begin();
  });
}

}  // namespace devferry::detail

#include "array/pitched.hpp"

#include "runtime/running.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

// Transferring this few rows is cheaper than building and launching a kernel, however narrow the
// rows are.
constexpr std::int64_t kFewRows = 256;
// Each transfer has an overhead of some microseconds, which is negligible if the transfers are few
// or large.
constexpr std::int64_t kFewTransfers = 4;
constexpr std::int64_t kLargeTransfer = 256 * kKiB;

bool has_valid_pitches(const Transfer::Side& side, const Transfer& transfer) {
  if (side.row_pitch < transfer.width) return false;
  return transfer.depth == 1 || (side.slice_pitch % side.row_pitch == 0 &&
                                 side.slice_pitch / side.row_pitch >= transfer.height);
}

}  // namespace

PitchedCopy::PitchedCopy(const CopyPlan& plan, Location dst, Location src, const Context& context)
    : first_{{dst + plan.dst_offset}, {src + plan.src_offset}, plan.run},
      wide_row_(context.info().wide_row) {
  const Axis* rows = nullptr;
  const Axis* slices = nullptr;
  const auto consider = [&](const Axis* row, const Axis* slice) {
    const Axis outer = slice != nullptr ? *slice : Axis{};
    const Transfer candidate{{first_.dst.start, row->dst_stride, outer.dst_stride},
                             {first_.src.start, row->src_stride, outer.src_stride},
                             plan.run,
                             row->extent,
                             outer.extent};
    if (candidate.height * candidate.depth > first_.height * first_.depth &&
        has_valid_pitches(candidate.dst, candidate) &&
        has_valid_pitches(candidate.src, candidate) && context.accepts(candidate)) {
      first_ = candidate;
      rows = row;
      slices = slice;
    }
  };
  if (plan.is_ordered()) {
    consider(&plan.axes.back(), nullptr);  // Any other axis would change the order of writes.
  } else {
    for (const Axis* row = plan.axes.end(); row != plan.axes.begin();) {
      consider(--row, nullptr);
      for (const Axis* slice = plan.axes.begin(); slice != row; ++slice) consider(row, slice);
    }
  }
  for (const Axis& axis : plan.axes) {
    if (&axis == rows || &axis == slices) continue;
    loops_.push_back(axis);
    transfer_count_ *= axis.extent;
  }
}

bool PitchedCopy::is_efficient() const {
  const std::int64_t rows = first_.height * first_.depth;
  if (transfer_count_ <= kFewTransfers) {
    return first_.width >= wide_row_ || rows * transfer_count_ <= kFewRows;
  }
  return first_.width >= wide_row_ && rows * first_.width >= kLargeTransfer;
}

void PitchedCopy::enqueue(Stream& stream, Writing& writing) const {
  for_each_index(loops_, [&](std::int64_t dst_offset, std::int64_t src_offset) {
    Transfer transfer = first_;
    transfer.dst.start = first_.dst.start + dst_offset;
    transfer.src.start = first_.src.start + src_offset;
    enqueue_transfer(stream, transfer, writing);
  });
}

}  // namespace devferry::detail

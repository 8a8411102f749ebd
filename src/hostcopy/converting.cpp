#include "hostcopy/converting.hpp"

#include <array>

#include "hostcopy/axes.hpp"
#include "hostcopy/convert/converter.hpp"
#include "hostcopy/loops.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Shorter runs are gathered first, so that they fill the converter's vectors and share its calls.
constexpr std::int64_t kMinElementsInPlace = 64;

constexpr std::int64_t kStageBytes = 8 * kKiB;

struct alignas(kLineBytes) Stage {
  std::array<std::byte, kStageBytes> bytes;
};

void convert_through_stages(const CopyPlan& piece, std::byte* dst, const std::byte* src,
                            const Converter& converter) {
  Stage gathered;
  Stage converted;
  const CopyPlan gather = into_stage(piece);
  const CopyPlan scatter = out_of_stage(piece);
  copy_loops(gathered.bytes.data(), src, gather.run, gather.axes);
  if (scatter.axes.empty()) {
    converter.convert(dst, gathered.bytes.data(), unit_count(piece));
  } else {
    converter.convert(converted.bytes.data(), gathered.bytes.data(), unit_count(piece));
    copy_loops(dst, converted.bytes.data(), scatter.run, scatter.axes);
  }
}

}  // namespace

void convert_in_loops(const CopyPlan& plan, std::byte* dst, const std::byte* src,
                      const Kernels& kernels) {
  const Converter converter(*plan.conversion, kernels);
  const std::int64_t count = plan.run_as_axis().extent;
  if (plan.axes.empty() || count >= kMinElementsInPlace) {
    for_each_index(plan.axes, [&](std::int64_t to, std::int64_t from) {
      converter.convert(dst + to, src + from, count);
    });
    return;
  }
  for_each_piece(plan, kStageBytes, [&](const CopyPlan& piece) {
    convert_through_stages(piece, dst + (piece.dst_offset - plan.dst_offset),
                           src + (piece.src_offset - plan.src_offset), converter);
  });
}

}  // namespace devferry::detail::hostcopy

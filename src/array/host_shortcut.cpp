#include "array/host_shortcut.hpp"

#include <algorithm>

#include "layout/casting.hpp"
#include "runtime/mirrors.hpp"
#include "runtime/ordering.hpp"
#include "runtime/shared_ranges.hpp"

namespace devferry::detail {
namespace {

/// The view's addresses, as `Position` counts them. Nothing for a write that has to be refused.
std::optional<ByteRange> compared_range_of(const HostView& view, Mode mode) {
  const std::optional<ByteRange> range = addresses_of(view);
  const auto [shift, readonly] = mirror_at(view.first);
  if (!range || (readonly && mode != Mode::Read)) return std::nullopt;
  return ByteRange{range->begin + shift, range->end + shift};
}

}  // namespace

std::optional<ByteRange> addresses_of(const HostView& view) {
  const auto first = reinterpret_cast<std::intptr_t>(view.first);
  ByteRange span{first, first};
  bool overflow = __builtin_add_overflow(first, view.dtype->itemsize(), &span.end);
  for (std::size_t i = 0; i < view.shape.size(); ++i) {
    if (view.shape[i] == 0) return std::nullopt;
    std::int64_t reach = 0;
    overflow |= __builtin_mul_overflow(view.strides[i], view.stride_unit, &reach);
    overflow |= __builtin_mul_overflow(view.shape[i] - 1, reach, &reach);
    std::int64_t& edge = reach < 0 ? span.begin : span.end;
    overflow |= __builtin_add_overflow(edge, reach, &edge);
  }
  if (overflow || span.begin <= 0) return std::nullopt;
  return span;
}

std::optional<CopyPlan> plan_host_shortcut(const HostView& dst, const HostView& src,
                                           Casting casting) {
  if (!std::ranges::equal(dst.shape, src.shape) || dst.dtype->has_padding()) return std::nullopt;
  CopyPlan plan{dst.dtype->itemsize()};
  if (casting > Casting::Equiv) plan.conversion = find_conversion(*dst.dtype, *src.dtype, casting);
  if (!plan.conversion && *dst.dtype != *src.dtype) return std::nullopt;

  const std::optional<ByteRange> written = compared_range_of(dst, Mode::Write);
  const std::optional<ByteRange> read = compared_range_of(src, Mode::Read);
  const auto is_free = [](const Footprint& bytes) {
    return is_ready(bytes) && !(is_host_memory_listed && may_be_shared_on_host(bytes.range));
  };
  if (!written || !read || written->intersects(*read) ||
      !is_free({nullptr, *written, Mode::Write}) || !is_free({nullptr, *read, Mode::Read})) {
    return std::nullopt;
  }

  for (std::size_t i = 0; i < dst.shape.size(); ++i) {
    plan.axes.push_back(
        {dst.shape[i], dst.strides[i] * dst.stride_unit, src.strides[i] * src.stride_unit});
  }
  return simplify(plan);
}

}  // namespace devferry::detail

#include "array/host_shortcut.hpp"

#include <algorithm>

#include "runtime/ordering.hpp"

namespace devferry::detail {
namespace {

/// The addresses that a view spans. Nothing if it is empty, or cannot be real memory.
std::optional<ByteRange> addresses_of(const HostView& view) {
  const auto first = reinterpret_cast<std::intptr_t>(view.first);
  ByteRange span{first, first};
  bool overflow = __builtin_add_overflow(first, view.dtype->itemsize(), &span.end);
  for (std::size_t i = 0; i < view.shape.size(); ++i) {
    if (view.shape[i] == 0) return std::nullopt;
    std::int64_t reach = 0;
    overflow |= __builtin_mul_overflow(view.shape[i] - 1, view.strides[i], &reach);
    std::int64_t& edge = reach < 0 ? span.begin : span.end;
    overflow |= __builtin_add_overflow(edge, reach, &edge);
  }
  if (overflow || span.begin <= 0) return std::nullopt;
  return span;
}

}  // namespace

std::optional<CopyPlan> plan_host_shortcut(const HostView& dst, const HostView& src) {
  if (!std::ranges::equal(dst.shape, src.shape) || *dst.dtype != *src.dtype ||
      dst.dtype->has_padding() || !nothing_pending()) {
    return std::nullopt;
  }
  const std::optional<ByteRange> written = addresses_of(dst);
  const std::optional<ByteRange> read = addresses_of(src);
  if (!written || !read || written->intersects(*read)) return std::nullopt;

  CopyPlan plan{dst.dtype->itemsize()};
  for (std::size_t i = 0; i < dst.shape.size(); ++i) {
    plan.axes.push_back({dst.shape[i], dst.strides[i], src.strides[i]});
  }
  return simplify(plan);
}

}  // namespace devferry::detail

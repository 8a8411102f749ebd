#pragma once

// Wrapping two host arrays as `Array`s costs several times as much as copying a few bytes. A caller
// who has only addresses and strides can try this first, and fall back on `copy`.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "devferry/dtype.hpp"
#include "layout/plan.hpp"

namespace devferry::detail {

/// Elements in ordinary host memory. It owns nothing.
struct HostView {
  std::byte* first = nullptr;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
  const DType* dtype = nullptr;
  std::int64_t stride_unit = 1;  ///< The bytes that a stride of 1 stands for.
};

/// The addresses that a view spans. Nothing if it is empty, or cannot be real memory.
std::optional<ByteRange> addresses_of(const HostView& view);

/// The plan that `hostcopy::run` may run at once between the two first elements. There is none
/// where `copy` has more to do or to refuse: broadcasting, byte order, padding, overlapping spans,
/// or work pending on them. The caller checks that `dst` is writable.
std::optional<CopyPlan> plan_host_shortcut(const HostView& dst, const HostView& src);

}  // namespace devferry::detail

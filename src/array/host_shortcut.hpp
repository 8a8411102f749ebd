#pragma once

// Wrapping two host arrays as `Array`s costs several times as much as copying a few bytes. A caller
// who has only addresses and strides can try this first, and fall back on `copy`.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "devferry/casting.hpp"
#include "devferry/dtype.hpp"
#include "layout/plan.hpp"

namespace devferry::detail {

/// A non-owning view of elements in ordinary host memory.
struct HostView {
  std::byte* first = nullptr;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
  const DType* dtype = nullptr;
  std::int64_t stride_unit = 1;  ///< The unit of `strides`, in bytes.
};

/// The address range that a view spans, or nullopt if the view is empty or cannot be real memory.
std::optional<ByteRange> addresses_of(const HostView& view);

/// Returns a plan that can be passed straight to `hostcopy::run`, with `dst.first` and `src.first`.
/// Returns nullopt if `copy` would have to do more, or would reject the arguments: for
/// broadcasting, byte swaps alone, padding, overlapping spans, or pending work on the spans. The
/// caller must check that `dst` is writable.
std::optional<CopyPlan> plan_host_shortcut(const HostView& dst, const HostView& src,
                                           Casting casting = Casting::Equiv);

}  // namespace devferry::detail

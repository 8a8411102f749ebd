#pragma once

#include <optional>
#include <vector>

#include "devferry/array.hpp"
#include "layout/plan.hpp"

namespace devferry::detail {

/// `dst[...] = src`, checked and turned into plans. It borrows both arrays.
class Assignment {
 public:
  /// Throws if `dst` is read-only, or the types or shapes do not fit.
  Assignment(const Array& dst, const Array& src);

  /// Whether nothing would change: there are no bytes, or each element would be copied to itself.
  bool is_empty() const;

  /// Whether the two sides share a byte, so that the source has to be set aside first.
  bool overlaps() const;

  /// Calls `visit` with one plan, or for records with padding or mixed byte order, one per stretch.
  void for_each_plan(FunctionRef<void(const CopyPlan&)> visit) const;

 private:
  const Array& dst_;
  const Array& src_;
  CopyPlan elements_;
  std::optional<Layout> broadcast_;
};

}  // namespace devferry::detail

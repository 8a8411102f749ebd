#pragma once

#include <optional>
#include <vector>

#include "devferry/array.hpp"
#include "devferry/casting.hpp"
#include "layout/plan.hpp"

namespace devferry::detail {

/// Validates `dst[...] = src` and turns it into copy plans. Both arrays must outlive it.
class Assignment {
 public:
  /// Throws if `dst` is read-only, if `casting` refuses the types, or if the shapes do not fit.
  Assignment(const Array& dst, const Array& src, Casting casting = Casting::Equiv);

  /// Whether nothing would change: there are no bytes, or each element would be copied to itself.
  bool is_empty() const;

  /// Whether the source and destination share a byte, in which case the source must first be copied
  /// to a temporary.
  bool overlaps() const;

  /// Calls `visit` with each plan. There is usually one, but a record with padding or mixed byte
  /// order needs one for each contiguous part that is copied the same way.
  void for_each_plan(FunctionRef<void(const CopyPlan&)> visit) const;

 private:
  const Array& dst_;
  const Array& src_;
  CopyPlan elements_;
  std::optional<Layout> broadcast_;
};

}  // namespace devferry::detail

#pragma once

#include <cstdint>

#include "layout/plan.hpp"
#include "runtime/access.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// Runs a plan as the fewest rectangular transfers that a context accepts. Up to two of the plan's
/// axes become rows and slices, and the others are looped over. This works for any plan, but may be
/// slow.
class PitchedCopy {
 public:
  PitchedCopy(const CopyPlan& plan, Location dst, Location src, const Context& context);

  std::int64_t transfer_count() const { return transfer_count_; }

  /// Whether packing the elements with a kernel first would gain little.
  bool is_efficient() const;

  void enqueue(Stream& stream, Writing& writing) const;

 private:
  Transfer first_;
  std::int64_t wide_row_;
  Axes loops_;
  std::int64_t transfer_count_ = 1;
};

}  // namespace devferry::detail

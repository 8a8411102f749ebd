#pragma once

#include <cstdint>

#include "layout/plan.hpp"
#include "runtime/access.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// A plan as the fewest rectangular transfers that a context takes: up to two of its axes become
/// rows and slices, and the others are looped over. Any plan can be done this way, if slowly.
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

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "layout/plan.hpp"
#include "runtime/running.hpp"

namespace devferry::detail {

/// One way to move some bytes: a plan with its route chosen, or many plans that are fused. Making
/// the step of a single plan builds no kernel, so it is cheap to make one only to describe it.
class Step {
 public:
  virtual ~Step() = default;

  /// The lines "route: ..." and "method: ..." of `explain`.
  virtual std::string describe() const = 0;

  /// The most staging or scratch memory that the step uses.
  virtual std::int64_t staged_bytes() const { return 0; }

  /// Builds any kernels, and returns work that may outlive the step. `operands` are the accesses to
  /// the destinations and sources, destinations first, and `queue` is where the work will run.
  virtual Work prepare(Accesses operands, const std::optional<Queue>& queue) const = 0;
};

/// Chooses the route of `plan`. `read` is the access to the source. The choice holds only for
/// `queue`, and only until more work is submitted, because a fill reads its value now. Both
/// memories must outlive the step.
std::unique_ptr<Step> choose_step(const CopyPlan& plan, const Memory& dst, const Access& read,
                                  const std::optional<Queue>& queue);

}  // namespace devferry::detail
